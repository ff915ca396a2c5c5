"""Keeps a swap in the model's config, so that `save_pretrained` writes it into config.json.

The entry `megattn` is `{"format": 1, "layers": {name: layer}}`. A name leaves out the base model's prefix, so that it
holds under any head. A layer is "eager" or "sdpa" if it is not swapped, and otherwise a mapping of its overrides as
`encode` writes them. An override that cannot be stored is null.

Where an override changes the result, the config also names the `attn_implementation`. So only megattn can load it.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import yaml
from torch import nn
from transformers.configuration_utils import PretrainedConfig  # Exports import this in transformers 4 too.

from megattn import masks, mods
from megattn.core.tiling import Tiles, Tiling
from megattn.integrations.transformers import IMPLEMENTATION
from megattn.layers.selectors.settings import read_selector
from megattn.masks import bands, base, block_layout, heads
from megattn.swap.family import Plan, is_library_model
from megattn.swap.layer import KEEP_THE_RESULT, Lost, Overrides, changes_the_result, merged_overrides

_JOINS = {"all": (base.Both, operator.and_), "any": (base.Either, operator.or_)}
_BANDS = {
    "causal": (bands.Causal, masks.causal),
    "window": (bands.Window, masks.window),
    "chunked": (bands.Chunked, masks.chunked),
    "prefix": (bands.Prefix, masks.prefix),
}
KEY, FORMAT = "megattn", 1
_OWN = ("eager", "sdpa")  # Any other name could make transformers fetch and run a kernel.
_NAMED = "attn_implementation"
_NEEDS = ", which you must name when loading, and then give its {} again with megattn.swap_attention"


class StockView:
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


def copy_configs(model: nn.Module) -> None:
    """Gives the model its own copies of its configs.

    Another model may have been built from the same config object, and must not change along with this one.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        configs = {name: x for name, x in vars(module).items() if isinstance(x, PretrainedConfig | StockView)}
        vars(module).update({name: copy.deepcopy(config, memo) for name, config in configs.items()})


class NotStorableError(Exception):
    """The value holds code, weights or devices."""


def encode(name: str, value: Any) -> Any:
    if value is Lost.LOST:
        raise NotStorableError
    if name == "mask":
        return _encode_mask(value)
    if name == "score_mod" and type(value) is mods.Alibi:
        return ["alibi", value.heads]
    if name in ("tiling", "selector"):
        return dataclasses.asdict(value)
    if name == "backend":
        return value
    if name in ("scale", "softcap", "dropout"):
        return "inf" if value == math.inf else float(value)
    raise NotStorableError


def decode(name: str, value: Any) -> Any:
    """Returns the override, which the caller must still check as it would a user's."""
    if name == "mask":
        return _decode_mask(value)
    if name == "score_mod":
        if not isinstance(value, list) or value[0] != "alibi":
            raise ValueError(f"{value!r} is no score_mod that megattn stores")
        return mods.Alibi(*value[1:])
    if name == "tiling":
        return Tiling(**{key: tiles and Tiles(**tiles) for key, tiles in value.items()})
    if name == "selector":
        return read_selector(value)
    return math.inf if value == "inf" else value


def _encode_mask(mask: Any) -> list[Any]:
    """Returns the mask's kind, followed by its arguments. A user's subclass of a built-in mask is not that mask."""
    for kind, (cls, _) in _JOINS.items():
        if type(mask) is cls:
            parts = []
            while type(mask) is cls:  # A long chain becomes one list, because JSON's readers limit the depth.
                parts.append(mask.right)
                mask = mask.left
            return [kind, *map(_encode_mask, [mask, *reversed(parts)])]
    for kind, (band, _) in _BANDS.items():
        if type(mask) is band:
            return [kind, *dataclasses.astuple(mask)]
    if type(mask) is base.Not:
        return ["not", _encode_mask(mask.inner)]
    if type(mask) is heads.PerHead:
        return ["per_head", *map(_encode_mask, mask.masks)]
    if type(mask) is block_layout.Blocks:
        return ["blocks", *mask.shape, mask.block_size, mask.bits]
    raise NotStorableError


def _decode_mask(value: Any) -> masks.Mask:
    kind, *arguments = value
    if kind in _JOINS:
        return functools.reduce(_JOINS[kind][1], map(_decode_mask, arguments))
    if kind in _BANDS:
        return _BANDS[kind][1](*arguments)  # type: ignore[no-any-return, operator]
    if kind == "not":
        (inner,) = arguments
        return ~_decode_mask(inner)
    if kind == "per_head":
        return masks.per_head(map(_decode_mask, arguments))
    if kind == "blocks":
        rows, columns, size, bits = arguments
        cells = np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8))
        return masks.blocks(cells[: rows * columns].reshape(rows, columns), size)
    raise ValueError(f"{value!r} is no mask that megattn stores")


class SwappedName(str):
    """A swapped model's `config.name_or_path`. Libraries such as TRL load that name to get the same model again."""

    entry: dict[str, Any]

    @classmethod
    def of(cls, name: str, entry: dict[str, Any]) -> SwappedName:
        named = cls(name)
        named.entry = entry
        return named


for _dumper in (yaml.Dumper, yaml.SafeDumper):  # Model cards hold the name.
    _dumper.add_representer(SwappedName, lambda dumper, name: dumper.represent_str(str(name)))


def entry_changes_the_result(entry: Any) -> bool:
    layers = entry.get("layers") if isinstance(entry, dict) else None
    return isinstance(layers, dict) and any(map(changes_the_result, layers.values()))


def _holders(module: Any, prefix: str = "", outer: Any = None) -> Iterator[tuple[str, Any]]:
    """Yields each model that has a config of its own, from the outside in. Any of them can be saved or loaded alone."""
    if is_library_model(module):
        if module.config is not outer:
            yield prefix, module
        outer = module.config
    for name, child in module.named_children():
        yield from _holders(child, f"{prefix}{name}.", outer)


def _keyed(holder: Any, prefix: str, names: list[str]) -> dict[str, str]:
    """Maps the stored name of each module inside the holder to its full name."""
    inner = [name for name in names if name.startswith(prefix)]
    return {name.removeprefix(prefix).removeprefix(f"{holder.base_model_prefix}."): name for name in inner}


def write_swap(model: nn.Module, modules: Mapping[str, Any], plan: Plan) -> None:
    """Stores the plan in the model's configs. A swap of every layer with no overrides needs no entry."""
    layers = {name: _encoded(module, plan.get(name)) for name, module in modules.items()}
    with_own_code = {name: overrides for name, overrides in plan.items() if name not in modules}
    if any(map(changes_the_result, with_own_code.values())):
        layers |= {name: _encoded(None, overrides) for name, overrides in with_own_code.items()}
    entries = {}
    for prefix, holder in _holders(model):
        own = {key: layers[name] for key, name in _keyed(holder, prefix, list(layers)).items()}
        is_needed = any(own.values()) and any(name in plan for name in layers)
        entries[holder] = {"format": FORMAT, "layers": own} if is_needed else None
    if any(vars(holder.config).get(KEY) != entry for holder, entry in entries.items()):
        copy_configs(model)
    for holder, entry in entries.items():
        vars(holder.config).pop(KEY, None)
        if str(vars(holder.config).get(_NAMED)).startswith(IMPLEMENTATION):
            del vars(holder.config)[_NAMED]
        vars(holder.config)["_name_or_path"] = str(holder.config.name_or_path)
        if entry is not None:
            vars(holder.config)[KEY] = entry
        if entry is not None and entry_changes_the_result(entry):
            lost = [name for name in _lost(entry) if name not in KEEP_THE_RESULT]
            vars(holder.config)[_NAMED] = IMPLEMENTATION + _NEEDS.format(" and ".join(lost)) * bool(lost)
            vars(holder.config)["_name_or_path"] = SwappedName.of(holder.config.name_or_path, entry)


def _encoded(module: Any, overrides: Overrides | None) -> Any:
    if overrides is None:
        return "sdpa" if module.config._attn_implementation == "sdpa" else "eager"
    layer = dict.fromkeys(overrides)
    for name, value in overrides.items():
        with contextlib.suppress(NotStorableError):
            layer[name] = encode(name, value)
    return layer


def _lost(entry: Any) -> list[str]:
    """Returns the names of the overrides that the entry could not hold."""
    layers = [layer for layer in entry["layers"].values() if isinstance(layer, dict)] if entry else []
    return list(dict.fromkeys(name for layer in layers for name, value in layer.items() if value is None))


def read_swap(model: nn.Module, modules: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the configs hold for each layer that was loaded as "megattn", and has not yet been given it.

    That is the name of the layer's own attention, or its overrides.
    """
    waiting = [name for name, module in modules.items() if _is_waiting(module)]
    found: dict[str, Any] = {}
    for prefix, holder in _holders(model):
        if (names := _keyed(holder, prefix, waiting)) and KEY in vars(holder.config):
            found = _matched(vars(holder.config)[KEY], names, found.keys() >= set(names.values())) | found
    return found


def plan_in(entry: Any, model: nn.Module, modules: Mapping[str, Any]) -> Plan:
    """Returns the plan that an entry describes, for a transformers model whose config need not hold it."""
    layers = _matched(entry, _keyed(model, "", list(modules)))
    return {name: layer for name, layer in layers.items() if isinstance(layer, dict)}


def _matched(entry: Any, names: dict[str, str], may_differ: bool = False) -> dict[str, Any]:
    layers = decoded(entry)
    if names.keys().isdisjoint(layers) and not may_differ:
        raise ValueError(
            f"the entry {KEY!r} in the config describes layers such as {next(iter(layers), None)}, but this "
            f"model's are named like {next(iter(names), None)}: load it with the class that saved it"
        )
    return {names[key]: layer for key, layer in layers.items() if key in names}


def _is_waiting(module: Any) -> bool:
    return module.config._attn_implementation == IMPLEMENTATION and "_megattn_stock" not in vars(module)


def decoded(entry: Any) -> dict[str, Any]:
    version = entry.get("format") if isinstance(entry, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"the entry {KEY!r} in the config has format {version}, but this megattn reads only format {FORMAT}: "
            "upgrade megattn"
        )
    try:
        if version != FORMAT or entry.keys() != {"format", "layers"}:
            raise ValueError(f"it must hold format {FORMAT} and layers, and nothing else")
        return {name: _decoded_layer(layer) for name, layer in entry["layers"].items()}
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"the entry {KEY!r} in the config cannot be read ({error}): correct it, or delete it and swap again"
        ) from None


def _decoded_layer(layer: Any) -> Any:
    if isinstance(layer, dict):
        overrides = {name: Lost.LOST if x is None else decode(name, x) for name, x in layer.items()}
        merged_overrides({}, overrides)
        return {name: x for name, x in overrides.items() if x is not Lost.LOST or name not in KEEP_THE_RESULT}
    if layer not in _OWN:
        raise ValueError(f"a layer must be {' or '.join(_OWN)} or a mapping of overrides, got {layer!r}")
    return layer


def write_before_saving(model: nn.Module, modules: Mapping[str, Any], plan: Plan) -> None:
    """Brings the entry up to date, since a part of the model may have been swapped alone. Warns of what it lacks."""
    write_swap(model, modules, plan)
    if lost := _lost(vars(model.config).get(KEY)):
        warnings.warn(
            f"config.json cannot hold the override {', '.join(lost)}, because it holds no code, weights or devices: "
            "after loading the model, pass that to megattn.swap_attention again",
            stacklevel=3,
        )


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stored pickles hold this as their model's method."""
    return type(model).save_pretrained(model, *args, **kwargs)
