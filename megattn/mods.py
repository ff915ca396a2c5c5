"""Ready-made score_mods. As with the built-in masks, the last query sits at the last key."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from megattn.formulas.tracing.binding import BuiltInMod
from megattn.masks.base import whole_number

__all__ = ["Alibi", "RelativeBias"]


@dataclass(frozen=True)
class Alibi(BuiltInMod):
    """ALiBi (Press et al., 2022): subtracts the distance to the key, times a fixed slope for each of `heads`."""

    heads: int

    def __post_init__(self) -> None:
        whole_number("Alibi's heads", self.heads, 1)

    def __call__(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # Heads past the largest power of two take every other slope of twice that many.
        count = 1 << (self.heads.bit_length() - 1)
        rank = h + 1.0 if count == self.heads else torch.where(h < count, h + 1.0, h + (0.5 - count))
        return score - torch.exp2(rank * (-8 / count)) * (q_idx - kv_idx).abs()


class RelativeBias(nn.Module, BuiltInMod):
    """T5's learned bias (Raffel et al., 2020): one number for each head and bucket of distances. It starts at 0.

    Half of the buckets hold one distance each, and the rest grow geometrically up to `max_distance`. A bidirectional
    bias gives each direction half of `buckets`; otherwise all later keys share the query's own bucket.
    """

    def __init__(self, heads: int, buckets: int = 32, max_distance: int = 128, bidirectional: bool = False) -> None:
        super().__init__()
        buckets = whole_number("RelativeBias's buckets", buckets, 4)
        self.max_distance = whole_number("RelativeBias's max_distance", max_distance, buckets // 2 + 1)
        self.bidirectional = bidirectional
        self._starts = _bucket_starts(buckets // (1 + bidirectional), self.max_distance)
        self.weight = nn.Parameter(torch.zeros(buckets, whole_number("RelativeBias's heads", heads, 1)))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    @property
    def heads(self) -> int:  # type: ignore[override]
        return self.weight.shape[1]

    def forward(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        count, back = len(self.weight) // (1 + self.bidirectional), q_idx - kv_idx
        distance = back.abs() if self.bidirectional else back.clamp(min=0)
        bucket = sum((distance >= start for start in self._starts), distance.clamp(max=count // 2))
        return score + self.weight[bucket + count * (back < 0) if self.bidirectional else bucket, h]


def _bucket_starts(count: int, max_distance: int) -> list[int]:
    """Returns the least distance of each growing bucket after the first.

    They are worked out once, as integers, so that every device puts a distance in the same bucket.
    """
    exact = count // 2
    distances = torch.arange(exact, max_distance + 1, device="cpu")
    growth = (torch.log(distances.float() / exact) / math.log(max_distance / exact) * (count - exact)).long()
    return (exact + torch.searchsorted(growth, torch.arange(1, count - exact, device="cpu"))).tolist()
