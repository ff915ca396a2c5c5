"""The one interface between `attention()` and its back ends: `attend(Call) -> Result`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.formulas.tensors import Region, captured_part, torch_library
from megattn.masks.base import Pairs

if TYPE_CHECKING:
    from megattn.parallel import Sharding


@dataclass(frozen=True)
class Call:
    """Checked inputs on one device, with one floating dtype and one batch size, and no empty dimension."""

    q: Tensor  # [B, H, Sq, D]
    k: Tensor  # [B, G, Sk, D]
    v: Tensor  # [B, G, Sk, Dv]
    settings: Settings
    q_ids: Tensor | None = None  # int32 or int64 [B, Sq]; negative for padding
    k_ids: Tensor | None = None  # the same dtype, [B, Sk]
    seed: Tensor | None = None  # int32 [2], present when spec.dropout > 0
    sharding: Sharding | None = None
    sinks: Tensor | None = None  # [H]; they are applied to the back end's result
    captured: tuple[Tensor, ...] = ()  # as spec.captured describes: of this shard's rows and heads, and of all tokens

    def pairs(self) -> Pairs:
        """Every pair, as int32 indices that broadcast to [B, H, Sq, Sk]."""
        shard, device = self.settings.placed(self.q.shape), self.q.device
        firsts, sizes = (shard.first_row, shard.first_head, shard.first_query, 0), (*self.q.shape[:3], self.k.shape[2])
        batch, head, query, key = (
            torch.arange(first, first + size, dtype=torch.int32, device=device)
            for first, size in zip(firsts, sizes, strict=True)
        )
        offset, asarray = self.k.shape[2] - shard.q_len, partial(torch.as_tensor, device=device)
        indices = batch[:, None, None, None], head[:, None, None], query[:, None], key
        library = torch_library(device, torch.promote_types(self.q.dtype, torch.float32))
        whole = slice(None), slice(None), slice(0, sizes[2]), slice(0, sizes[3])
        return Pairs(*indices, offset, asarray, library, lambda place: self.captured_part(place, whole))

    def captured_part(self, place: int, region: Region) -> Tensor:
        return captured_part(
            self.captured[place], self.settings.captured[place], self.in_whole(region), self.k.shape[2]
        )

    def in_whole(self, region: Region) -> Region:
        """With its queries counted from the first of the whole call."""
        rows, heads, queries, keys = region
        first = self.settings.placed(self.q.shape).first_query
        return rows, heads, slice(first + queries.start, first + queries.stop), keys


class Result(NamedTuple):
    """A query that sees no key has output 0, and -inf for both statistics."""

    out: Tensor  # [B, H, Sq, Dv] in q's dtype
    lse: Tensor | None  # [B, H, Sq] in float32 (float64 for float64 inputs); may be None unless spec.needs_lse
    max_logit: Tensor | None  # the same, with no gradient; may be None unless spec.needs_max

    def map(self, change: Callable[[Tensor], Tensor]) -> Result:
        return Result(change(self.out), *(None if x is None else change(x) for x in self[1:]))


def for_each_captured(settings: Settings, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """From the gradients of the trained inputs."""
    remaining = iter(gradients)
    return [next(remaining) if each.trained else None for each in settings.captured]


def repeat_kv_heads(x: Tensor, split: Split) -> Tensor:
    """Enough copies of each KV head that every shard of heads holds whole ones."""
    return x[:, :, None].expand(-1, -1, split.kv_copies(x.shape[1]), -1, -1).flatten(1, 2)


def reordered(x: Tensor, dim: int, split: Split, natural: bool) -> Tensor:
    """A whole sequence, from the caller's order into the natural one or the other way."""
    if not split.arrives_balanced(x.shape[dim]):
        return x
    order = [chunk for pair in split.chunks() for chunk in pair]
    chunks = x.chunk(len(order), dim)
    return torch.cat([chunks[order.index(n) if natural else order[n]] for n in range(len(order))], dim)
