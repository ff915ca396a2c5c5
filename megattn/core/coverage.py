"""Spreads a selection over a range of keys, for the back ends that score every pair."""

from __future__ import annotations

import torch
from torch import Tensor

_MOST_COMPARED = 4  # With more entries than this, marking the blocks' edges is faster than comparing with each.


def covered(starts: Tensor, block_size: int, first_key: int, count: int) -> Tensor:
    """Returns booleans [..., count] from first keys [..., K]. They say which of these keys lie in one of the blocks."""
    low, high = (torch.where(starts < 0, 0, starts - first_key + end).clamp(0, count) for end in (0, block_size))
    if starts.shape[-1] <= _MOST_COMPARED or starts.device.type in ("xla", "tpu"):  # XLA's scatter is no cheaper.
        keys = torch.arange(count, dtype=starts.dtype, device=starts.device)
        return ((low[..., None] <= keys) & (keys < high[..., None])).any(-2)
    ones = torch.ones_like(starts)
    edges = starts.new_zeros((*starts.shape[:-1], count + 1)).scatter_add(-1, low.long(), ones)
    return edges.scatter_add(-1, high.long(), -ones).cumsum(-1, dtype=starts.dtype)[..., :count] > 0
