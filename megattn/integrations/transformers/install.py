"""Switches a model's layers between megattn and their original attention implementation.

In transformers, one config names the implementation for the masks and for all layers. We set that name to megattn's.
Each layer that is not swapped gets a view of the config that shows the old name, and a hook that builds the old kind of
mask.
"""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks, causal_mask_function

from megattn.core import torch_compat
from megattn.hardware import xla_compat
from megattn.integrations.transformers import IMPLEMENTATION
from megattn.integrations.transformers.mask_interface import Description, description_of
from megattn.integrations.transformers.mask_rules import Rules
from megattn.integrations.transformers.saved_swap import StockView, copy_configs, read_swap
from megattn.integrations.transformers.segment_ids import (
    NEVER_SKIP,
    Frame,
    chunk_ids,
    document_ids,
    frame_of,
    refuse_leaks,
    remembered,
    temperature_leaks,
    with_received,
)
from megattn.swap.documents import joined_ids
from megattn.swap.family import Plan, is_library_model, parameters_of
from megattn.swap.layer import layer_of
from megattn.swap.leaks import made_up_call
from megattn.swap.plan import find_sites, on_a_stand_in
from megattn.swap.segment_ids import leaks_around, received_ids


def install(model: nn.Module, modules: list[Any], swapped: list[Any]) -> None:
    """Makes the modules in `swapped` use megattn, and the rest of `modules` use their own attention."""
    named = {name: module for name, module in model.named_modules() if module in modules}
    saved = {named[name]: own for name, own in read_swap(model, named).items() if isinstance(own, str)}
    stock = {module: _release(module) for module in modules} | saved
    ours = {id(module.config) for module in swapped}
    wanted = {module: IMPLEMENTATION if id(module.config) in ours else stock[module] for module in modules}
    if any(module.config._attn_implementation != name for module, name in wanted.items()):
        copy_configs(model)
    for module, name in wanted.items():
        module.config._attn_implementation_internal = name  # the public setter would change the sub-configs too
        if name == IMPLEMENTATION:
            module._megattn_stock = stock[module], module.register_forward_pre_hook(_prepare, with_kwargs=True)
            if module not in swapped:
                module.config = StockView(module.config, stock[module])


def _release(module: Any) -> str:
    """Removes the module's config view and hook, and returns the implementation that it would use without megattn."""
    stock, hook = vars(module).pop("_megattn_stock", ("eager", None))
    if hook is not None:
        hook.remove()
    if isinstance(module.config, StockView):
        module.config = module.config.viewed
    current: str = module.config._attn_implementation
    return stock if current == IMPLEMENTATION else current


def _prepare(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook that replaces megattn's mask with the stock mask if the layer runs its own attention."""
    name, layer = module.config._attn_implementation, layer_of(module)
    if torch_compat.is_recomputing():
        xla_compat.keep_recomputed(args[0] if args else kwargs.get("hidden_states"))
    if name == IMPLEMENTATION:
        return args, kwargs
    if layer is not None and layer.overrides:
        raise ValueError(
            f"the model was switched to {name!r} attention, which would ignore the overrides "
            f"{', '.join(layer.overrides)}: call megattn.swap.restore(model), or swap it again"
        )

    if layer is None and "segment_parents" in received_ids(module):
        raise ValueError(f"layer {getattr(module, 'layer_idx', '')} is not swapped, and knows no segment_parents")
    if layer is not None and "segment_ids" in received_ids(module):
        raise ValueError(f"the model was switched to {name!r} attention, which would ignore segment_ids: swap it again")

    def own(value: Any) -> Any:
        if type(value) is dict and any(description_of(each) for each in value.values()):
            return {key: own(each) for key, each in value.items()}
        description = description_of(value)
        if description is None:
            return value
        given = with_received(module, kwargs, description)
        frame = frame_of(description, module, value.device)
        if leaks_around(module) or temperature_leaks(module):
            ids = document_ids(frame, description.rules or Rules(), given)
            refuse_leaks(module, frame, ids, given, swapped=False)
        return remembered(
            description, f"{name} {description.rows}", given, lambda: _stock_mask(name, description, frame, given)
        )

    return tuple(own(value) for value in args), {key: own(value) for key, value in kwargs.items()}


def _stock_mask(name: str, description: Description, frame: Frame, given: dict[str, Any]) -> Any:
    """Builds the mask that the model would have built, but with documents kept apart as in the swapped layers."""
    arguments, rules = dict(description.arguments), description.rules or Rules()
    # All implementations except these three find documents from positions and offsets alone.
    if name not in ("eager", "sdpa", "flex_attention"):
        if given.get("segment_ids") is not None:
            raise ValueError(f"segment_ids would not reach the layers that keep {name}: swap those layers too")
    elif (ids := document_ids(frame, rules, given)) is not None:
        if rules.chunk_size and (rules.left, rules.right) == (None, 0):  # each document begins its own chunks
            ids = joined_ids(ids, chunk_ids(frame, rules, ids, given)) or ids
            arguments["mask_function"] = causal_mask_function
        q_ids, k_ids = (x.expand(frame.batch, -1) for x in ids)
        q_offset, kv_offset = arguments["q_offset"], arguments["kv_offset"]

        def together(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return (q_ids[b, q - q_offset] == k_ids[b, k - kv_offset]) & (k_ids[b, k - kv_offset] >= 0)

        arguments["mask_function"] = and_masks(arguments["mask_function"], together)
        arguments.update(NEVER_SKIP)
    if description.rows is not None:
        if name not in ("eager", "sdpa"):
            raise ValueError(f"the layers that keep {name} cannot take only the last queries: swap those layers too")
        return ALL_MASK_ATTENTION_FUNCTIONS[name](**arguments | NEVER_SKIP)[:, :, -description.rows :]
    return ALL_MASK_ATTENTION_FUNCTIONS[name](**arguments) if name in ALL_MASK_ATTENTION_FUNCTIONS else None


def dry_run(model: nn.Module, plan: Plan, prefix: str = "") -> None:
    """Raises a ValueError if a transformers model in `model` can run on text with its own attention but not swapped."""
    if not any(name.startswith(prefix) for name in plan):
        return
    if is_library_model(model) and "input_ids" in parameters_of(model):
        own = {name.removeprefix(prefix): overrides for name, overrides in plan.items() if name.startswith(prefix)}
        if (error := _failure(model, own)) is None:
            return
        if _is_refusal(error) or _failure(model, {}) is None:
            raise _refusal(model, error, prefix) from error
    # The model needs more than text. A part of it may still be able to tell.
    for name, child in model.named_children():
        dry_run(child, plan, f"{prefix}{name}.")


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


def _failure(model: nn.Module, plan: Plan) -> Exception | None:
    places: dict[int, str] = {}

    def run(stand_in: nn.Module) -> None:
        places.update({id(site.module): site.name for site in find_sites(stand_in)})
        stand_in(**made_up_call(stand_in, torch.device("cpu"))[1])

    try:
        on_a_stand_in(model, plan, run)
    except Exception as error:  # The model's own code can fail in any way.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if id(frame.f_locals.get("self")) in places:
                vars(error)["megattn_place"] = places[id(frame.f_locals["self"])]
        return error
    return None
