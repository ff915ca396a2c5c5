"""Keeps a swap in the model's config, so that `save_pretrained` writes it into config.json.

The entry `megattn` is `{"format": 1, "layers": {name: layer}}`. A name leaves out the base model's prefix, so that it
holds under any head. A layer is "eager" or "sdpa" if it is not swapped, and otherwise a mapping of its overrides as
`_encoding` writes them. An override that cannot be stored is null.

Where an override changes the result, the config also names the `attn_implementation`. So only megattn can load it.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import yaml
from torch import nn

from megattn.swap import _anatomy, _encoding, _overrides
from megattn.swap._hf._configs import copy_configs
from megattn.swap._overrides import KEEP_THE_RESULT, Lost, Overrides
from megattn.swap._sites import Site
from megattn.swap._transformers import IMPLEMENTATION, Transformers

KEY, FORMAT = "megattn", 1
_OWN = ("eager", "sdpa")  # Any other name could make transformers fetch and run a kernel.
_NAMED = "attn_implementation"
_NEEDS = ", which you must name when loading, and then give its {} again with megattn.swap_attention"
_Plan = dict[str, Overrides]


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


def changes_the_result(entry: Any) -> bool:
    layers = entry.get("layers") if isinstance(entry, dict) else None
    return isinstance(layers, dict) and any(map(_overrides.changes_the_result, layers.values()))


def _holders(module: Any, prefix: str = "", outer: Any = None) -> Iterator[tuple[str, Any]]:
    """Yields each model that has a config of its own, from the outside in. Any of them can be saved or loaded alone."""
    if _anatomy.is_pretrained(module):
        if module.config is not outer:
            yield prefix, module
        outer = module.config
    for name, child in module.named_children():
        yield from _holders(child, f"{prefix}{name}.", outer)


def _keyed(holder: Any, prefix: str, names: list[str]) -> dict[str, str]:
    """Maps the stored name of each module inside the holder to its full name."""
    inner = [name for name in names if name.startswith(prefix)]
    return {name.removeprefix(prefix).removeprefix(f"{holder.base_model_prefix}."): name for name in inner}


def write(model: nn.Module, sites: list[Site], plan: _Plan) -> None:
    """Stores the plan in the model's configs. A swap of every layer with no overrides needs no entry."""
    layers = {site.name: _encoded(site, plan.get(site.name)) for site in sites if isinstance(site.family, Transformers)}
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
        if entry is not None and changes_the_result(entry):
            lost = [name for name in _lost(entry) if name not in KEEP_THE_RESULT]
            vars(holder.config)[_NAMED] = IMPLEMENTATION + _NEEDS.format(" and ".join(lost)) * bool(lost)
            vars(holder.config)["_name_or_path"] = SwappedName.of(holder.config.name_or_path, entry)
        if isinstance(vars(holder).get("save_pretrained"), _Saving):
            del vars(holder)["save_pretrained"]


def _encoded(site: Site, overrides: Overrides | None) -> Any:
    if overrides is None:
        return "sdpa" if site.module.config._attn_implementation == "sdpa" else "eager"
    layer = dict.fromkeys(overrides)
    for name, value in overrides.items():
        with contextlib.suppress(_encoding.NotStorableError):
            layer[name] = _encoding.encode(name, value)
    return layer


def _lost(entry: Any) -> list[str]:
    """Returns the names of the overrides that the entry could not hold."""
    layers = [layer for layer in entry["layers"].values() if isinstance(layer, dict)] if entry else []
    return list(dict.fromkeys(name for layer in layers for name, value in layer.items() if value is None))


class _Saving(functools.partial[Any]):
    """Older pickles hold this, around `_save`, as their model's `save_pretrained`."""


def _save(model: Any, *args: Any, **kwargs: Any) -> Any:
    return type(model).save_pretrained(model, *args, **kwargs)


def read(model: nn.Module, sites: list[Site]) -> dict[str, Any]:
    """Returns what the configs hold for each layer that was loaded as "megattn", and has not yet been given it.

    That is the name of the layer's own attention, or its overrides.
    """
    waiting = [site.name for site in sites if isinstance(site.family, Transformers) and _is_waiting(site.module)]
    found: dict[str, Any] = {}
    for prefix, holder in _holders(model):
        if (names := _keyed(holder, prefix, waiting)) and KEY in vars(holder.config):
            found = _matched(vars(holder.config)[KEY], names, found.keys() >= set(names.values())) | found
    return found


def plan_in(entry: Any, model: nn.Module, sites: list[Site]) -> _Plan:
    """Returns the plan that an entry describes, for a transformers model whose config need not hold it."""
    layers = _matched(entry, _keyed(model, "", [site.name for site in sites]))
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
        overrides = {name: Lost.LOST if x is None else _encoding.decode(name, x) for name, x in layer.items()}
        _overrides.merged({}, overrides)
        return {name: x for name, x in overrides.items() if x is not Lost.LOST or name not in KEEP_THE_RESULT}
    if layer not in _OWN:
        raise ValueError(f"a layer must be {' or '.join(_OWN)} or a mapping of overrides, got {layer!r}")
    return layer


def write_before_saving(model: nn.Module, sites: list[Site], plan: _Plan) -> None:
    """Brings the entry up to date, since a part of the model may have been swapped alone. Warns of what it lacks."""
    write(model, sites, plan)
    if lost := _lost(vars(model.config).get(KEY)):
        warnings.warn(
            f"config.json cannot hold the override {', '.join(lost)}, because it holds no code, weights or devices: "
            "after loading the model, pass that to megattn.swap_attention again",
            stacklevel=3,
        )
