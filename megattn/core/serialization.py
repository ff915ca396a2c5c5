"""Writes a call's settings as a string and reads them back, since a custom op takes only tensors and plain values.

The string holds every value, so a captured graph stays valid for as long as anyone keeps it.
"""

from __future__ import annotations

import functools
import json
import threading
from pkgutil import resolve_name
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from megattn.core.schedule import CACHE_SIZE

_classes: dict[str, type] = {}  # each class that this process has serialized, by the name that it was given
_naming = threading.Lock()


def serialize(value: Any) -> str:
    """Takes plain values, and tuples, named tuples and frozen dataclasses of them."""
    return _dump(_plain(value)) if torch.compiler.is_compiling() else _serialize_cached(value)


@functools.lru_cache(CACHE_SIZE)
def deserialize(text: str) -> Any:
    def build(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, *fields = map(build, value)
        return (_classes.get(name) or resolve_name(name))(*fields) if name else tuple(fields)

    return build(json.loads(text))


@functools.lru_cache(CACHE_SIZE, typed=True)
def _serialize_cached(value: Any) -> str:
    return _dump(_plain(value))


@torch.compiler.assume_constant_result
def _dump(plain: Any) -> str:
    return json.dumps(plain, separators=(",", ":"), default=_name_of)


def _plain(value: Any) -> Any:
    """A plain tuple becomes ("", *its items), and any other object (its class, *its fields)."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (int, float)):
        return guard_scalar(value)  # torch.compile may have made the number symbolic
    cls = type(value)
    if cls is tuple:
        return ("", *[_plain(item) for item in value])
    return (cls, *[_plain(getattr(value, name)) for name in getattr(cls, "__match_args__", ())])


def _name_of(cls: type) -> str:
    """Two classes never share a name, not even a class and its new version after a notebook's cell is run again."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    with _naming:
        while _classes.setdefault(name, cls) is not cls:
            name += "'"
    return name
