"""Keeps a swap in the model's config, so that `save_pretrained` writes it into config.json.

The entry `megattn` is `{"format": 1, "layers": {name: layer}}`. A name leaves out the base model's prefix, so that it
holds under any head. A layer is "eager" or "sdpa" if it is not swapped, and otherwise a mapping of its overrides as
`_encoding` writes them. An override that cannot be stored is null.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from megattn.swap import _anatomy, _encoding, _overrides
from megattn.swap._hf._configs import copy_configs
from megattn.swap._overrides import KEEP_THE_RESULT, Overrides
from megattn.swap._sites import Site
from megattn.swap._transformers import IMPLEMENTATION, Transformers

KEY, FORMAT = "megattn", 1
_OWN = ("eager", "sdpa")  # Any other name could make transformers fetch and run a kernel.
_Plan = dict[str, Overrides]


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
        if entry is not None:
            vars(holder.config)[KEY] = entry
        if isinstance(vars(holder).get("save_pretrained"), _Saving):
            del vars(holder)["save_pretrained"]
        if _lost(entry):
            vars(holder).setdefault("save_pretrained", _Saving(_save, holder))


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
    """A `save_pretrained` bound to its model, which copies and pickles along with it."""


def _save(model: Any, *args: Any, **kwargs: Any) -> Any:
    if lost := _lost(vars(model.config).get(KEY)):
        warnings.warn(
            f"config.json cannot hold the override {', '.join(lost)}, because it holds no code, weights or devices: "
            "after loading the model, pass that to megattn.swap_attention again",
            stacklevel=2,
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def read(model: nn.Module, sites: list[Site]) -> dict[str, Any]:
    """Returns what the configs hold for each layer that was loaded as "megattn", and has not yet been given it.

    That is the name of the layer's own attention, or its overrides with None for each one that was not stored.
    """
    waiting = [site.name for site in sites if isinstance(site.family, Transformers) and _is_waiting(site.module)]
    found: dict[str, Any] = {}
    for prefix, holder in _holders(model):
        if (names := _keyed(holder, prefix, waiting)) and KEY in vars(holder.config):
            layers = _decoded(vars(holder.config)[KEY])
            if names.keys().isdisjoint(layers) and not found.keys() >= set(names.values()):
                raise ValueError(
                    f"the entry {KEY!r} in the config describes layers such as {next(iter(layers), None)}, but this "
                    f"model's are named like {next(iter(names))}: load it with the class that saved it"
                )
            found = {names[key]: layer for key, layer in layers.items() if key in names} | found
    return found


def _is_waiting(module: Any) -> bool:
    return module.config._attn_implementation == IMPLEMENTATION and "_megattn_stock" not in vars(module)


def _decoded(entry: Any) -> dict[str, Any]:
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
        overrides = {name: value if value is None else _encoding.decode(name, value) for name, value in layer.items()}
        _overrides.merged({}, overrides)
        return overrides
    if layer not in _OWN:
        raise ValueError(f"a layer must be {' or '.join(_OWN)} or a mapping of overrides, got {layer!r}")
    return layer


def warn_of_swap(model: nn.Module, sites: list[Site], plan: _Plan) -> None:
    """Warns of what a swap to this plan would lose, now or when the model is saved."""
    warn_of_lost(read(model, sites), plan)
    is_stock = all(site.overrides() is None for site in sites)
    if is_stock and not any(plan.values()) and any(KEY in vars(holder.config) for _, holder in _holders(model)):
        warnings.warn(
            'this swap drops the one that the model was saved with: load it with attn_implementation="megattn" to '
            "keep that",
            stacklevel=3,
        )
    # Only a model with no head can be a part of another, and the search for that other model is slow.
    if any(plan.values()) and getattr(model, "base_model", model) is model:
        for outer in _anatomy.models_in_memory():
            if outer is not model and any(module is model for module in outer.modules()):
                warnings.warn(
                    f"this is a part of a {type(outer).__name__}, whose save_pretrained will not store the overrides: "
                    "swap the whole model, and name the part in `layers`",
                    stacklevel=3,
                )
                return


def warn_of_lost(stored: dict[str, Any], plan: _Plan) -> None:
    """Warns if the model is about to run without an override that it had when it was saved."""
    lost = {
        name
        for layer, overrides in stored.items()
        if isinstance(overrides, dict) and layer in plan
        for name, value in overrides.items()
        if value is None and name not in KEEP_THE_RESULT and name not in plan[layer]
    }
    if lost:
        warnings.warn(
            f"this model was saved with the override {', '.join(sorted(lost))}, which config.json could not hold, so "
            "its results will differ: pass that to megattn.swap_attention again",
            stacklevel=2,
        )
