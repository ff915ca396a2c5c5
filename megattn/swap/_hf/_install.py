"""Switches a model's layers between megattn and their original attention implementation.

In transformers, one config names the implementation for the masks and for all layers. We set that name to megattn's.
Each layer that is not swapped gets a view of the config that shows the old name, and a hook that builds the old kind of
mask.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks, causal_mask_function

from megattn.hardware import xla_compat
from megattn.swap import _documents, _segments
from megattn.swap._hf import _ids, _temperature
from megattn.swap._hf._call import (
    NEVER_SKIP,
    frame_of,
    is_recomputing,
    refuse_crossings,
    remembered,
    with_received,
)
from megattn.swap._hf._configs import copy_configs
from megattn.swap._hf._mask import Description, description_of
from megattn.swap._hf._rules import Rules
from megattn.swap._layer import layer_of
from megattn.swap._transformers import IMPLEMENTATION


class _StockView:
    """A view of a config that reports the original attention implementation in place of megattn."""

    def __init__(self, config: Any, stock: str) -> None:
        self.viewed, self.stock = config, stock

    @property
    def _attn_implementation(self) -> str:
        current: str = self.viewed._attn_implementation
        return self.stock if current == IMPLEMENTATION else current

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "viewed":  # copy and pickle look these up before __init__ has run
            raise AttributeError(name)
        return getattr(self.viewed, name)


def install(model: nn.Module, modules: list[Any], swapped: list[Any]) -> None:
    """Makes the modules in `swapped` use megattn, and the rest of `modules` use their own attention."""
    stock = {module: _release(module) for module in modules}
    ours = {id(module.config) for module in swapped}
    wanted = {module: IMPLEMENTATION if id(module.config) in ours else stock[module] for module in modules}
    if any(module.config._attn_implementation != name for module, name in wanted.items()):
        copy_configs(model)
    for module, name in wanted.items():
        module.config._attn_implementation_internal = name  # the public setter would change the sub-configs too
        if name == IMPLEMENTATION:
            module._megattn_stock = stock[module], module.register_forward_pre_hook(_prepare, with_kwargs=True)
            if module not in swapped:
                module.config = _StockView(module.config, stock[module])


def _release(module: Any) -> str:
    """Removes the module's config view and hook, and returns the implementation that it would use without megattn."""
    stock, hook = vars(module).pop("_megattn_stock", ("eager", None))
    if hook is not None:
        hook.remove()
    if isinstance(module.config, _StockView):
        module.config = module.config.viewed
    current: str = module.config._attn_implementation
    return stock if current == IMPLEMENTATION else current


def _prepare(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook that replaces megattn's mask with the stock mask if the layer runs its own attention."""
    name, layer = module.config._attn_implementation, layer_of(module)
    if is_recomputing():
        xla_compat.keep_recomputed(args[0] if args else kwargs.get("hidden_states"))
    if name == IMPLEMENTATION:
        return args, kwargs
    if layer is not None and layer.overrides:
        raise ValueError(
            f"the model was switched to {name!r} attention, which would ignore the overrides "
            f"{', '.join(layer.overrides)}: call megattn.swap.restore(model), or swap it again"
        )

    if layer is not None and "segment_ids" in _segments.received(module):
        raise ValueError(f"the model was switched to {name!r} attention, which would ignore segment_ids: swap it again")

    def own(value: Any) -> Any:
        if type(value) is dict and any(description_of(each) for each in value.values()):
            return {key: own(each) for key, each in value.items()}
        description = description_of(value)
        if description is None:
            return value
        given = with_received(module, kwargs, description)
        frame = frame_of(description, module, value.device)
        if _segments.crossings_around(module) or _temperature.crossings(module):
            ids = _ids.documents(frame, description.rules or Rules(), given)
            refuse_crossings(module, frame, ids, given, swapped=False)
        return remembered(
            description, f"{name} {description.rows}", given, lambda: _stock_mask(name, description, frame, given)
        )

    return tuple(own(value) for value in args), {key: own(value) for key, value in kwargs.items()}


def _stock_mask(name: str, description: Description, frame: _ids.Frame, given: dict[str, Any]) -> Any:
    """Builds the mask that the model would have built, but with documents kept apart as in the swapped layers."""
    arguments, rules = dict(description.arguments), description.rules or Rules()
    # All implementations except these three find documents from positions and offsets alone.
    if name not in ("eager", "sdpa", "flex_attention"):
        if given.get("segment_ids") is not None:
            raise ValueError(f"segment_ids would not reach the layers that keep {name}: swap those layers too")
    elif (ids := _ids.documents(frame, rules, given)) is not None:
        if rules.chunk_size and (rules.left, rules.right) == (None, 0):  # each document begins its own chunks
            ids = _documents.both(ids, _ids.chunks(frame, rules, ids, given)) or ids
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
