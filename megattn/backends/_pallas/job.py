"""What is static about a kernel call, and its spelling as a string.

A custom op takes only tensors and plain values. A string that says everything needs no registry, so a captured graph
stays valid for as long as anyone holds it.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any

import torch

from megattn._spec import Spec
from megattn._split import Split
from megattn.masks import Mask
from megattn.schedule import CACHE_SIZE
from megattn.tiling import Tiles, Tiling


@dataclass(frozen=True)
class Job:
    spec: Spec
    split: Split | None
    chip: str | None  # None for the interpreter


def spell(job: Job) -> str:
    return _dump(_plain(job)) if torch.compiler.is_compiling() else _spell_cached(job)


@functools.lru_cache(CACHE_SIZE)
def read(text: str) -> Job:
    classes = {cls.__name__: cls for cls in (Job, Spec, Split, Tiles, Tiling, *_subclasses(Mask))}

    def build(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, *fields = map(build, value)
        return classes[name](*fields) if name else tuple(fields)

    job: Job = build(json.loads(text))
    return job


@functools.lru_cache(CACHE_SIZE)
def _spell_cached(job: Job) -> str:
    return _dump(_plain(job))


@torch.compiler.assume_constant_result
def _dump(plain: Any) -> str:
    return json.dumps(plain, separators=(",", ":"))


def _plain(value: Any) -> Any:
    """A dataclass becomes (its class's name, *its fields), and a tuple ("", *its items)."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (int, float)):
        return constant(value)
    if isinstance(value, tuple):
        return ("", *[_plain(item) for item in value])
    return (type(value).__name__, *[_plain(getattr(value, name)) for name in type(value).__match_args__])


def constant(number: Any) -> Any:
    """Under torch.compile a number may be symbolic. The kernel needs its value, so this makes the graph guard on it."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def _subclasses(cls: type) -> list[type]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]
