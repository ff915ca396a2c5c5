"""Finds a model's attention modules, and picks those that `layers` names."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from megattn.common.errors import suggest
from megattn.swap._adapters import Registered, Unknown
from megattn.swap._anatomy import inside
from megattn.swap._family import Family
from megattn.swap._layer import layer_of
from megattn.swap._megatron import Megatron
from megattn.swap._nanogpt import NanoGPT
from megattn.swap._overrides import Overrides
from megattn.swap._transformers import Transformers

Layers = int | str | Iterable[int | str] | None
# A module belongs to the first family that matches it.
FAMILIES: tuple[Family, ...] = (Registered(), Transformers(), Megatron(), NanoGPT(), Unknown())


@dataclass(frozen=True)
class Site:
    """One attention module of a model."""

    name: str
    module: Any
    family: Family
    number: int | None = None

    @property
    def label(self) -> str:
        return self.name or "the model"

    @property
    def hears_segment_ids(self) -> bool:
        """Whether the layer honours segment ids. An unswapped transformers layer does too, through its mask, once any
        layer with its config is swapped.
        """
        return layer_of(self.module) is not None or hasattr(self.module, "_megattn_stock")

    def overrides(self) -> Overrides | None:
        """Returns the layer's overrides if it is swapped, and otherwise None."""
        return self.family.overrides(self.module)


def find(model: nn.Module) -> list[Site]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = [site for name, module in model.named_modules() if (site := _recognised(name, module))]
    known = [site for site in found if not isinstance(site.family, Unknown)]
    # A class that only sounds like attention is often a wrapper around one that is, or a part of it.
    found = [site for site in found if not any(inside(site.name, other.name) for other in known)]
    found = [site for site in found if site in known or not any(inside(other.name, site.name) for other in found)]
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
    if matches := [site for site in sites if site.name == name or inside(site.name, name)]:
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
    return next((Site(name, module, family) for family in FAMILIES if family.matches(module)), None)


def _own_number(module: nn.Module) -> int | None:
    if isinstance(number := getattr(module, "layer_idx", None), int):
        return number
    return number - 1 if isinstance(number := getattr(module, "layer_number", None), int) else None
