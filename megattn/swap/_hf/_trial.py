"""Rehearses a swap on a stand-in for the model, so that a model which cannot run is refused in advance."""

from __future__ import annotations

import traceback

import torch
from torch import nn

from megattn.swap import _anatomy, _leaks, _plan, _sites


def rehearse(model: nn.Module, plan: _plan.Plan, prefix: str = "") -> None:
    """Raises a ValueError if a transformers model in `model` can run on text with its own attention but not swapped."""
    if not any(name.startswith(prefix) for name in plan):
        return
    if _anatomy.is_pretrained(model) and "input_ids" in _anatomy.parameters_of(model):
        own = {name.removeprefix(prefix): overrides for name, overrides in plan.items() if name.startswith(prefix)}
        if (error := _failure(model, own)) is None:
            return
        if _is_refusal(error) or _failure(model, {}) is None:
            raise _refusal(model, error, prefix) from error
    # The model needs more than text. A part of it may still be able to tell.
    for name, child in model.named_children():
        rehearse(child, plan, f"{prefix}{name}.")


def _is_refusal(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, ValueError) and frames[-1].f_globals["__name__"].startswith("megattn.")


def _refusal(model: nn.Module, error: Exception, prefix: str) -> ValueError:
    place = (prefix + vars(error).get("megattn_place", "")).rstrip(".") or type(model).__name__
    if _is_refusal(error):
        return ValueError(f"{place} cannot be swapped: {error}")
    return ValueError(
        f"{place} cannot be swapped: it computes with its dense attention mask or its attention weights, which "
        f"megattn does not build ({error!r}). Leave it out of `layers`, or use another attn_implementation"
    )


def _failure(model: nn.Module, plan: _plan.Plan) -> Exception | None:
    places: dict[int, str] = {}

    def run(twin: nn.Module) -> None:
        places.update({id(site.module): site.name for site in _sites.find(twin)})
        twin(**_leaks.made_up_call(twin, torch.device("cpu"))[1])

    try:
        _plan.on_a_twin(model, plan, run)
    except Exception as error:  # The model's own code can fail in any way.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if id(frame.f_locals.get("self")) in places:
                vars(error)["megattn_place"] = places[id(frame.f_locals["self"])]
        return error
    return None
