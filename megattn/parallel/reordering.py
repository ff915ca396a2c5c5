"""Rearranges whole tensors before they are split over a mesh."""

from __future__ import annotations

import torch
from einops import repeat
from torch import Tensor

from megattn.core.split import Split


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
