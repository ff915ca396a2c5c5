"""Keeps a ring of ranks out of torch.compile's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from megattn.parallel import Sharding, is_on_xla

Function = TypeVar("Function", bound=Callable[..., Any])


def around_a_ring(function: Function, sharding: Sharding | None) -> Function:
    """Keeps `function` out of torch.compile's graph if it runs a ring of ranks, in which each rank makes other calls.

    The graph must end before the views of the ring's operands are taken, as torch cannot return DTensors that alias.
    """
    if not torch.compiler.is_dynamo_compiling() or not isinstance(sharding, Sharding) or is_on_xla(sharding):
        return function
    is_ring = sharding.strategy == "ring" and sharding.sequence_shards > 1
    return cast(Function, functools.partial(_uncompiled, function)) if is_ring else function


@torch.compiler.disable(reason="each rank of a ring makes other calls")
def _uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
