"""Rehearses a swap on a copy of the model that has no data, so that a model which cannot run is refused in advance."""

from __future__ import annotations

import copy
import traceback
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.configuration_utils import PreTrainedConfig

from megattn.masks.queries import check_fits
from megattn.swap import _anatomy, _plan, _sites
from megattn.swap._hf._configs import viewed
from megattn.swap._layer import Layer, layer_of
from megattn.swap._request import Request

_LENGTH = 3
_HARMLESS = ("torch.nn.", "transformers.", "transformers_modules.", "peft.", "__main__")


class _Rehearsed(Layer):
    """Makes a layer's checks, and computes nothing."""

    def attend(self, request: Request, training: bool) -> Tensor:
        self._check(request)
        heads = request.q.shape[1]
        if "mask" in self.overrides:
            check_fits(self.overrides["mask"], heads)
        return request.q.new_empty(*request.q.shape[:3], request.v.shape[3])


class _WithoutValues(TorchDispatchMode):
    """Answers the questions that models ask about values, in the way that suits a batch of plain text."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if function in (aten.all.default, aten.any.default) and args[0].is_meta:
            return torch.tensor(function is aten.all.default)
        if function is aten.nonzero.default:
            return args[0].new_empty(0, args[0].dim(), dtype=torch.long)
        return function(*args, **(kwargs or {}))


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
    # The model needs more than text, or needs real values. A part of it may still be able to tell.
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
    """The thread keeps the trial apart from whatever is active here, such as autocast or a call that is running."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_run, model, plan).result()


def _run(model: nn.Module, plan: _plan.Plan) -> Exception | None:
    places: dict[int, str] = {}
    try:
        twin: Any = _without_data(model, {})
        sites = _sites.find(twin)
        _plan.apply(twin, sites, plan)
        for site in sites:
            places[id(site.module)] = site.name
            if (layer := layer_of(site.module)) is not None:
                vars(site.module)["_megattn"] = _Rehearsed(layer.overrides)
        tokens = torch.zeros(1, _LENGTH, dtype=torch.long, device="meta")
        inputs = {"input_ids": tokens, "attention_mask": tokens, "decoder_input_ids": tokens, "use_cache": False}
        with torch.no_grad(), _WithoutValues():
            twin(**{name: x for name, x in inputs.items() if name in _anatomy.parameters_of(twin)})
    except Exception as error:  # The model's own code can fail in any way on tensors that have no values.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if id(frame.f_locals.get("self")) in places:
                vars(error)["megattn_place"] = places[id(frame.f_locals["self"])]
        return error
    return None


def _without_data(value: Any, memo: dict[int, Any]) -> Any:
    """Returns a copy of a module in eval mode, on the meta device and without hooks or any earlier swap."""
    if isinstance(value, Tensor):
        # One floating-point type keeps the model consistent even if it was meant to run under autocast.
        return torch.empty(
            value.shape, dtype=torch.float32 if value.is_floating_point() else value.dtype, device="meta"
        )
    if isinstance(viewed(value), PreTrainedConfig):
        config = copy.deepcopy(viewed(value), memo)
        config._attn_implementation_internal = "eager"
        config._experts_implementation_internal = "batched_mm"  # the others read values
        return config
    if not isinstance(value, nn.Module):
        return copy.copy(value) if type(value) in (list, dict) else value
    # Other libraries' modules may share state with their copies, or hand a tensor with no data to their own kernels.
    if not type(value).__module__.startswith(_HARMLESS) and not _anatomy.is_pretrained(value):
        raise TypeError(f"a {type(value).__name__} is not rehearsed")
    if id(value) not in memo:
        twin = memo[id(value)] = object.__new__(type(value))
        for name, x in vars(value).items():
            if name in ("_modules", "_parameters", "_buffers"):
                vars(twin)[name] = {key: _without_data(each, memo) for key, each in x.items()}
            elif "hooks" in name and isinstance(x, dict):
                vars(twin)[name] = OrderedDict()
            elif not name.startswith("_megattn") and not (callable(x) and hasattr(type(value), name)):
                vars(twin)[name] = _without_data(x, memo)
        twin.training = False
    return memo[id(value)]
