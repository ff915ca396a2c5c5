"""Gives masks numbers, because a custom op takes no Python objects.

A compiled graph may run at any later time, so entries are never dropped. There is one for each distinct traced mask.
"""

from __future__ import annotations

import operator
import threading
from typing import Any

import torch

from megattn.masks._base import Mask

_masks: list[Mask | None] = []
_lock = threading.Lock()


def mask_handle(mask: Mask | None) -> int:
    """Under torch.compile this is a constant, guarded on the mask's value."""
    return _register(_flatten(mask))


def mask_of(handle: int) -> Mask | None:
    return _masks[handle]


@torch.compiler.assume_constant_result
def _register(flat: Any) -> int:
    mask = _rebuild(flat)
    with _lock:
        if mask not in _masks:
            _masks.append(mask)
        return _masks.index(mask)


def _flatten(value: Any) -> Any:
    """Dynamo cannot pass a dataclass as a constant, but it can pass (type, *fields)."""
    if isinstance(value, Mask):
        return (type(value), *[_flatten(getattr(value, name)) for name in value.__match_args__])  # type: ignore[attr-defined]
    if isinstance(value, tuple):
        return (tuple, *[_flatten(item) for item in value])
    return operator.index(value) if isinstance(value, int) else value  # pins a size that Dynamo has made symbolic


def _rebuild(flat: Any) -> Any:
    if not isinstance(flat, tuple):
        return flat
    kind, fields = flat[0], [_rebuild(item) for item in flat[1:]]
    return tuple(fields) if kind is tuple else kind(*fields)
