"""One attention call on torch tensors, as a back end receives it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import repeat
from torch import Tensor

from megattn.core.operands import Operands
from megattn.core.settings import KeyShard, Settings
from megattn.formulas.tensors import Region, captured_part, torch_library
from megattn.masks import Pairs
from megattn.masks.selection import Chosen

_MOST_COMPARED = 4  # With more entries than this, marking the blocks' edges is faster than comparing with each.


@dataclass(frozen=True)
class Call:
    """The settings and operands of a call. The tensors are checked, on one device, and of one dtype and batch size."""

    settings: Settings
    operands: Operands

    @property
    def q(self) -> Tensor:
        return self.operands.q

    @property
    def k(self) -> Tensor:
        return self.operands.k

    @property
    def v(self) -> Tensor:
        return self.operands.v

    @property
    def keys(self) -> KeyShard:
        """Where `k` and `v` lie in the whole call."""
        return self.settings.placed_keys(self.k.shape)

    def with_settings(self, **changes: Any) -> Call:
        return Call(self.settings._replace(**changes), self.operands)

    def with_operands(self, **changes: Any) -> Call:
        return Call(self.settings, self.operands._replace(**changes))

    def needs_gradient(self) -> bool:
        own = self.operands
        others = own.k, own.v, own.gains, *own.captured
        return torch.is_grad_enabled() and (
            own.q.requires_grad or any(x is not None and x.requires_grad for x in others)
        )

    def with_zeroed_padding(self) -> Call:
        """Returns the call with zeros in q, k and v at each padded token."""
        q_ids, k_ids = self.operands.q_ids, self.operands.k_ids
        return self.with_operands(q=zeroed(self.q, q_ids), k=zeroed(self.k, k_ids), v=zeroed(self.v, k_ids))

    def pairs(self) -> Pairs:
        """Returns every query-key pair, as int32 indices that broadcast to [B, H, Sq, Sk]."""
        shard, device = self.settings.placed(self.q.shape), self.q.device
        firsts = shard.first_row, shard.first_head, shard.first_query, self.keys.first_key
        sizes = *self.q.shape[:3], self.k.shape[2]
        batch, head, query, key = (
            torch.arange(first, first + size, dtype=torch.int32, device=device)
            for first, size in zip(firsts, sizes, strict=True)
        )
        offset, asarray = self.keys.k_len - shard.q_len, partial(torch.as_tensor, device=device)
        indices = batch[:, None, None, None], head[:, None, None], query[:, None], key
        library = torch_library(device, torch.promote_types(self.q.dtype, torch.float32))
        whole = slice(None), slice(None), slice(0, sizes[2]), slice(0, sizes[3])

        def selected(chosen: Chosen) -> Tensor:
            found = covered(self.operands.selection[..., chosen.columns], chosen.block_size, 0, sizes[3])
            return (
                found if found.shape[1] == 1 else repeat(found, "b g q k -> b (g n) q k", n=sizes[1] // found.shape[1])
            )

        return Pairs(*indices, offset, asarray, library, lambda place: self.captured_part(place, whole), None, selected)

    def captured_part(self, place: int, region: Region) -> Tensor:
        """Returns the values of one captured input in a region of this call's pairs."""
        x, kind = self.operands.captured[place], self.settings.captured[place]
        return captured_part(x, kind, self.in_whole(region), self.keys.k_len)

    def in_whole(self, region: Region) -> Region:
        """Returns the region with its queries and keys counted from the first ones of the whole call."""
        rows, heads, queries, keys = region
        query, key = self.settings.placed(self.q.shape).first_query, self.keys.first_key
        queries = slice(query + queries.start, query + queries.stop) if isinstance(queries, slice) else query + queries
        return rows, heads, queries, slice(key + keys.start, key + keys.stop)


def zeroed(x: Tensor, ids: Tensor) -> Tensor:
    """Returns x, which is [B, heads, S, size], with zeros wherever `ids` is negative. So is its gradient."""
    return torch.where(ids[:, None, :, None] < 0, 0.0, x)


def covered(starts: Tensor, block_size: int, first_key: int, count: int) -> Tensor:
    """Returns booleans [..., count] from first keys [..., K]. They say which of these keys lie in one of the blocks."""
    low, high = (torch.where(starts < 0, 0, starts - first_key + end).clamp(0, count) for end in (0, block_size))
    if starts.shape[-1] <= _MOST_COMPARED or starts.device.type in ("xla", "tpu"):  # XLA's scatter is no cheaper.
        keys = torch.arange(count, dtype=starts.dtype, device=starts.device)
        return ((low[..., None] <= keys) & (keys < high[..., None])).any(-2)
    ones = torch.ones_like(starts)
    edges = starts.new_zeros((*starts.shape[:-1], count + 1)).scatter_add(-1, low.long(), ones)
    return edges.scatter_add(-1, high.long(), -ones).cumsum(-1, dtype=starts.dtype)[..., :count] > 0
