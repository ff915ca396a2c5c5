"""The checked settings of one attention call. The torch and JAX entry points share these checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from megattn.core.tiling import Tiling
from megattn.formulas.graph import Captured, Formula
from megattn.masks.base import MAX_LENGTH, Mask

if TYPE_CHECKING:
    from megattn.formulas.tracing.binding import Binding

Shape = Sequence[int]
_LARGEST_SAFE_CAP = 50.0  # exp(50) is 5e21, which leaves a factor of 1e16 on either side for the values and their sum


@dataclass(frozen=True)
class Shard:
    """Where a call's queries lie in a larger call, whose indices masks and dropout must see. It has all the keys."""

    first_row: int
    first_head: int
    first_query: int
    heads: int  # these two are the larger call's
    q_len: int


@dataclass(frozen=True)
class Settings:
    """All that is static about a call, beyond its shapes. Equal specs share their tile tables and traces."""

    mask: Mask | None
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    needs_lse: bool = False  # the caller uses lse, and so may send a gradient back through it
    needs_max: bool = False
    tiling: Tiling | None = None
    shard: Shard | None = None
    score_mod: Formula | None = None
    captured: tuple[Captured, ...] = ()  # the inputs that the formulas of score_mod and the mask read

    def traced(self, binding: Binding, score_mod: Any) -> Settings:
        """With formulas for `score_mod` and for the mask's mods."""
        mask = None if self.mask is None else self.mask._bound(binding.mask_mod)
        formula = None if score_mod is None else binding.score_mod(score_mod)
        return replace(self, mask=mask, score_mod=formula, captured=tuple(binding.captured))

    def placed(self, q: Shape) -> Shard:
        return self.shard or Shard(0, 0, 0, q[1], q[2])

    @property
    def tracks_row_max(self) -> bool:
        """Whether the softmax must subtract a running maximum. Under a small cap, exp stays within float32 as it is."""
        bounded = self.softcap is not None and self.softcap <= _LARGEST_SAFE_CAP and self.score_mod is None
        return self.needs_max or not bounded

    @property
    def trained(self) -> list[int]:
        """The captured inputs that get a gradient."""
        return [place for place, each in enumerate(self.captured) if each.trained]


def check_shapes(q: Shape, k: Shape, v: Shape) -> None:
    def shapes() -> str:
        return f"q is {tuple(q)}, k is {tuple(k)} and v is {tuple(v)}"

    if not len(q) == len(k) == len(v) == 4:
        raise ValueError(f"q, k and v must each be [batch, heads, length, head size], but {shapes()}")
    if tuple(k[:3]) != tuple(v[:3]):
        raise ValueError(f"k and v must have the same batch, heads and length, but {shapes()}")
    if k[0] not in (1, q[0]):
        raise ValueError(f"k and v must have q's batch size {q[0]}, or 1, but {shapes()}")
    if q[3] != k[3]:
        raise ValueError(f"q and k must have the same head size, but {shapes()}")
    if 0 in (q[1], k[1], q[3], v[3]):
        raise ValueError(f"head counts and head sizes must be at least 1, but {shapes()}")
    if q[1] % k[1]:
        raise ValueError(
            f"the {k[1]} KV heads must divide the {q[1]} query heads; {shapes()}, "
            "read as [batch, heads, length, head size]"
        )
    if max(q[2], k[2]) > MAX_LENGTH:
        raise ValueError(f"a sequence may have at most {MAX_LENGTH} tokens, but {shapes()}")


def split_segment_ids(segment_ids: Any, q: Shape, k: Shape) -> tuple[Any, Any]:
    """The query ids and the key ids, with their shapes checked."""
    paired = isinstance(segment_ids, (tuple, list))
    pair = tuple(segment_ids) if paired else (segment_ids, segment_ids)
    if len(pair) != 2 or not all(hasattr(ids, "shape") for ids in pair):
        raise TypeError(
            "segment_ids must be an integer array [batch, length] or a pair of them (query ids, key ids), "
            f"got {type(segment_ids).__name__}"
        )
    if not paired and q[2] != k[2]:
        raise ValueError(f"with {q[2]} queries and {k[2]} keys, segment_ids must be a pair (query ids, key ids)")
    for side, ids, length in (("query", pair[0], q[2]), ("key", pair[1], k[2])):
        if len(ids.shape) != 2 or ids.shape[0] not in (1, q[0]) or ids.shape[1] != length:
            raise ValueError(f"the {side} segment ids must have shape {(q[0], length)}, got {tuple(ids.shape)}")
    return pair[0], pair[1]


def check_mask(mask: Any, q: Shape, k: Shape) -> Mask | None:
    if mask is None:
        return None
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must come from megattn.masks, such as masks.causal(), got {type(mask).__name__}; "
            "give padding as negative segment_ids, a boolean array as masks.blocks(array, 1), "
            "a function as masks.from_mod(function), and a BlockMask as masks.from_block_mask(block_mask)"
        )
    mask._check(q[1], q[2], k[2], q[0])
    return mask


def check_scale(scale: Any, head_size: int) -> float:
    if scale is None:
        return head_size**-0.5
    if not math.isfinite(_number("scale", scale)):
        raise ValueError(f"scale must be finite, or None for 1 / sqrt(head size), got {scale}")
    return float(scale)


def check_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if not 0 < _number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, got {softcap}")
    return float(softcap)


def check_dropout(dropout: Any) -> float:
    if not 0 <= _number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return float(dropout)


def check_tiling(tiling: Any) -> Tiling | None:
    if tiling is not None and not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a megattn.Tiling, or None to choose one automatically, got {tiling!r}")
    return tiling


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    return float(value)
