"""Finds a model's attention modules, and picks those that `layers` names."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from megattn.common.errors import suggest
from megattn.swap import _adapters, _megatron, _nanogpt
from megattn.swap._layer import layer_of
from megattn.swap._overrides import Overrides

Layers = int | str | Iterable[int | str] | None
IMPLEMENTATION = "megattn"  # our name in transformers


@dataclass(frozen=True)
class Site:
    name: str
    module: Any
    family: str  # "registered", "transformers", "megatron", "nanogpt" or "unknown"
    forward: _adapters.Forward | None = None
    number: int | None = None

    @property
    def label(self) -> str:
        return self.name or "the model"

    @property
    def hears_segment_ids(self) -> bool:
        """A transformers layer does so as soon as any layer with its config is swapped, by way of its mask."""
        return layer_of(self.module) is not None or hasattr(self.module, "_megattn_stock")

    def overrides(self) -> Overrides | None:
        """None unless the layer is swapped."""
        layer = layer_of(self.module)
        if self.family != "transformers":
            return None if layer is None else layer.overrides
        if self.module.config._attn_implementation != IMPLEMENTATION:
            return None
        return {} if layer is None else layer.overrides


def find(model: nn.Module) -> list[Site]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = [site for name, module in model.named_modules() if (site := _recognised(name, module))]
    known = [site for site in found if site.family != "unknown"]
    # A class that only sounds like attention is often a wrapper around one that is, or a part of it.
    found = [site for site in found if not any(_inside(site.name, other.name) for other in known)]
    found = [site for site in found if site in known or not any(_inside(other.name, site.name) for other in found)]
    numbers = [_own_number(site.module) for site in found]
    if all(number is None for number in numbers):
        numbers = list(range(len(found)))
    return [replace(site, number=number) for site, number in zip(found, numbers, strict=True)]


def choose(sites: list[Site], layers: Layers) -> list[Site]:
    if layers is None:
        return sites
    wanted = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    names = {site.name for each in wanted for site in (_named if isinstance(each, str) else _numbered)(sites, each)}
    return [site for site in sites if site.name in names]


def _named(sites: list[Site], name: Any) -> list[Site]:
    if matches := [site for site in sites if site.name == name or _inside(site.name, name)]:
        return matches
    raise ValueError(f"layers names {name!r}, which holds no attention; {suggest(name, [s.name for s in sites])}")


def _numbered(sites: list[Site], number: Any) -> list[Site]:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"layers takes layer numbers and module names, got {number!r}")
    numbers, index = sorted({site.number for site in sites if site.number is not None}), operator.index(number)
    if index < 0 and numbers:
        index += numbers[-1] + 1
    if index not in numbers:
        raise ValueError(f"layer {number} is out of range: the layers with attention are {numbers}")
    return [site for site in sites if site.number == index]


def _recognised(name: str, module: nn.Module) -> Site | None:
    if forward := _adapters.registered_for(module):
        return Site(name, module, "registered", forward)
    if _uses_transformers_interface(module):
        return Site(name, module, "transformers")
    if _megatron.matches(module):
        return Site(name, module, "megatron", _megatron.forward)
    if _nanogpt.matches(module):
        return Site(name, module, "nanogpt", functools.partial(_adapters.with_attend, _nanogpt.forward))
    return Site(name, module, "unknown") if re.search(r"(Attention|Attn)\d*$", type(module).__name__) else None


def _uses_transformers_interface(module: nn.Module) -> bool:
    """Base classes count, since a subclass may call `super().forward`."""
    if not hasattr(getattr(module, "config", None), "_attn_implementation"):
        return False
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(module).__mro__ if "forward" in vars(cls)]
    names = [getattr(getattr(forward, "__code__", None), "co_names", ()) for forward in forwards]
    for used in names:
        if "ALL_ATTENTION_FUNCTIONS" in used or "super" not in used:
            return "ALL_ATTENTION_FUNCTIONS" in used
    return False


def _own_number(module: nn.Module) -> int | None:
    if isinstance(number := getattr(module, "layer_idx", None), int):
        return number
    return number - 1 if isinstance(number := getattr(module, "layer_number", None), int) else None


def _inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(outer + "."))
