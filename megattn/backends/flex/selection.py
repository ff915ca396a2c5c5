"""Gives FlexAttention a selection: a table of bits for its mask_mod, and the tiles that some query chose."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.masks.selection import Chosen


def as_bits(selection: Tensor, chosen: Chosen, k_len: int) -> Tensor:
    """Returns int32 [B, G or 1, Sq, 1 + words]. All of a query's blocks start equally far past a multiple of their
    size. The first column holds that distance, and the others hold a bit for each block.
    """
    starts, size = selection[..., chosen.columns].sort(3).values, chosen.block_size
    is_new = (starts >= 0) & (starts != F.pad(starts[..., :-1], (1, 0), value=-1))
    blocks = starts.clamp(min=0) // size + 1  # The keys before a query's first possible block have the number 0.
    words = starts.new_zeros((*starts.shape[:3], (k_len // size + 1) // 32 + 1))
    words = words.scatter_add(3, (blocks >> 5).long(), is_new.int() << (blocks & 31))
    return torch.cat([starts[..., -1:].clamp(min=0) % size, words], 3)


def is_set(table: Any, where: tuple[Any, Any, Any], key: Any, chosen: Chosen) -> Any:
    """Reads the table of `as_bits` inside a mod, at a batch row, a group and a query."""
    shift = 0 if chosen.is_aligned else table[(*where, key - key)]
    block = (key - shift + chosen.block_size) // chosen.block_size
    return (table[(*where, 1 + (block >> 5))] >> (block & 31)) & 1 == 1


def touched(selection: Tensor, chosen: Chosen, k_len: int, tile: int) -> Tensor:
    """Returns booleans [B, G or 1, query tiles, key tiles], True where some query chose some key."""
    starts = F.pad(selection[..., chosen.columns], (0, 0, 0, -selection.shape[2] % tile), value=-1)
    starts, count = starts.unflatten(2, (-1, tile)).flatten(3), (k_len + tile - 1) // tile
    ends = (starts.clamp(min=0) // tile, (starts + chosen.block_size + tile - 1) // tile)
    low, high, ones = *(x.clamp(0, count).long() for x in ends), (starts >= 0).int()
    edges = starts.new_zeros((*starts.shape[:3], count + 1)).scatter_add(3, low, ones).scatter_add(3, high, -ones)
    return edges.cumsum(3)[..., :count] > 0
