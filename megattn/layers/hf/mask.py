"""Reads a window or chunks from transformers' mask function, at lengths that no trial could run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megattn.layers.hf.advice import KEEP_IT

FAR = 1 << 21  # A window or a chunk that is longer than this counts as none.


def mask_fields(function: Callable[..., Tensor], heads: int) -> dict[str, Any]:
    """Returns the fields of AttentionConfig that give this mask."""

    def allows(query: Any, key: Any, head: Any = 0) -> Tensor:
        row, head, query, key = torch.broadcast_tensors(*map(torch.as_tensor, (0, head, query, key)))
        try:
            return function(row, head, query, key).expand(query.shape)
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"its model's attention_mask depends on the tokens ({error}): {KEEP_IT}") from error

    def reach(seen: Callable[[int], Tensor]) -> int:
        """Returns the greatest distance that is seen, or -1 if there is no limit."""
        low, high = 0, FAR + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if seen(middle) else (low, middle)
        return -1 if low == FAR else low

    left, right = reach(lambda distance: allows(distance, 0)), reach(lambda distance: allows(0, distance))
    is_chunked = left > 0 and not allows(left + 1, left)

    # The pairs lie at all scales of distance, and on both sides of each edge.
    generator = torch.Generator().manual_seed(0)
    query, distance = (FAR ** torch.rand(2, 20_000, generator=generator, dtype=torch.float64)).long() - 1
    distance[::2] *= -1
    edges = torch.tensor([0, -1, 1, left, left + 1, -right, -right - 1]).repeat(500)
    distance[: len(edges)] = edges
    key = (query - distance).clamp(0, FAR)
    expected = ((query - key <= left) | (left < 0)) & ((key - query <= right) | (right < 0))
    if is_chunked:
        expected &= query // (left + 1) == key // (left + 1)
    if not torch.equal(allows(query, key, torch.arange(len(query)) % heads), expected):
        raise ValueError(f"its model's attention_mask is neither full, causal, a window nor chunks: {KEEP_IT}")

    fields: dict[str, Any] = {} if right == 0 else {"causal": False}
    if is_chunked:
        return fields | {"chunk_size": left + 1}
    return fields | ({"window_size": (left, right)} if left >= 0 or right > 0 else {})
