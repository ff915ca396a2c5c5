"""What happens around a sharded call: whole tensors are rearranged, and a ring of ranks is kept from torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from einops import repeat
from torch import Tensor

from megattn.core.split import Split
from megattn.parallel import Sharding, is_on_xla

Function = TypeVar("Function", bound=Callable[..., Any])


def repeat_kv_heads(x: Tensor, split: Split) -> Tensor:
    """Repeats each KV head often enough that every shard of heads holds whole ones."""
    return repeat(x, "b g s d -> b (g copies) s d", copies=split.kv_copies(x.shape[1]))


def reordered(x: Tensor, dim: int, split: Split, natural: bool) -> Tensor:
    """Takes a whole sequence from the caller's order into the natural one, or with `natural=False` back."""
    if not split.arrives_balanced(x.shape[dim]):
        return x
    order = split.chunk_order(x.shape[dim], natural)
    chunks = x.chunk(len(order), dim)
    return torch.cat([chunks[index] for index in order], dim)


def is_compiling_a_ring(sharding: Sharding | None) -> bool:
    """Each rank of a ring makes other calls, so it must stay out of torch.compile's graph.

    The graph must end before the views of the ring's operands are taken, as torch cannot return DTensors that alias.
    """
    if not torch.compiler.is_dynamo_compiling() or not isinstance(sharding, Sharding) or is_on_xla(sharding):
        return False
    return sharding.strategy == "ring" and sharding.sequence_shards > 1


def around_a_ring(function: Function, sharding: Sharding | None) -> Function:
    return cast(Function, functools.partial(uncompiled, function)) if is_compiling_a_ring(sharding) else function


@torch.compiler.disable(reason="each rank of a ring makes other calls")
def uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
