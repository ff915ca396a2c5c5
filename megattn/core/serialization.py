"""A call's static settings as a string, since a custom op takes only tensors and plain values.

A string that says everything needs no registry, so a captured graph stays valid for as long as anyone holds it.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from megattn.core.schedule import CACHE_SIZE
from megattn.core.settings import Settings, Shard
from megattn.core.split import Split
from megattn.core.tiling import Tiles, Tiling
from megattn.formulas.graph import Captured, Formula, Node
from megattn.masks import Mask


def serialize(settings: Any) -> str:
    """Takes plain values, and tuples and frozen dataclasses of them."""
    return _dump(_plain(settings)) if torch.compiler.is_compiling() else _serialize_cached(settings)


@functools.lru_cache(CACHE_SIZE)
def deserialize(text: str) -> Any:
    classes = {
        cls.__name__: cls
        for cls in (Captured, Formula, Node, Shard, Settings, Split, Tiles, Tiling, *_subclasses(Mask))
    }

    def build(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, *fields = map(build, value)
        return classes[name](*fields) if name else tuple(fields)

    return build(json.loads(text))


@functools.lru_cache(CACHE_SIZE)
def _serialize_cached(settings: Any) -> str:
    return _dump(_plain(settings))


@torch.compiler.assume_constant_result
def _dump(plain: Any) -> str:
    return json.dumps(plain, separators=(",", ":"))


def _plain(value: Any) -> Any:
    """A dataclass becomes (its class's name, *its fields), and a tuple ("", *its items)."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (int, float)):
        return guard_scalar(value)  # torch.compile may have made it symbolic
    if isinstance(value, tuple):
        return ("", *[_plain(item) for item in value])
    return (type(value).__name__, *[_plain(getattr(value, name)) for name in type(value).__match_args__])


def _subclasses(cls: Any) -> list[type]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]
