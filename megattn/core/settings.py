"""The settings of one attention call, and the checks on them that the torch and JAX entry points share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from megattn.core.operands import Shape
from megattn.core.split import Split
from megattn.core.tiling import Tiling
from megattn.formulas.graph import Captured, Formula
from megattn.masks import Mask
from megattn.masks.queries import check_fits, with_traced_mods

if TYPE_CHECKING:
    from megattn.formulas.tracing.binding import Binding

LOG2_E = math.log2(math.e)  # turns a natural logit into one for exp2, which is the faster of the two everywhere
_LARGEST_SAFE_CAP = 50.0  # exp(50) is 5e21, which leaves a factor of 1e16 on either side for the values and their sum
_LARGEST_USEFUL_CAP = 1e30  # A larger one changes no float32 score below 1e26, and its reciprocal may round to 0.


@dataclass(frozen=True)
class Shard:
    """Where one rank's queries lie in the whole call. Masks and dropout must see the indices of the whole call."""

    first_row: int
    first_head: int
    first_query: int
    heads: int  # of the whole call
    q_len: int  # of the whole call


@dataclass(frozen=True)
class KeyShard:
    """Where some consecutive keys lie in the whole call."""

    first_key: int
    k_len: int  # of the whole call


@dataclass(frozen=True)
class Rotary:
    """Asks the kernel to normalise and rotate q and k itself. `Operands.angles` and `Operands.gains` go with it."""

    interleaved: bool  # whether RoPE pairs adjacent channels, and not those of the two halves
    epsilon: float | None = None  # of the RMS norm over each head, which comes first. None leaves the norm out.


class Settings(NamedTuple):
    """Everything about a call that is known before it runs, apart from its shapes.

    The settings travel together from `attention()` through every bridge to the kernels. Calls with equal settings
    share their tile tables and their compiled programs. A field's default must mean that its feature is off, since a
    back end has to list every feature whose field has another value.

    With a `split` and both shards, the tensors are what the first sequence shard's device hands to its kernel.
    """

    mask: Mask | None = None
    scale: float = 1.0
    softcap: float | None = None
    dropout: float = 0.0
    needs_lse: bool = False  # The caller uses lse, and so may send a gradient back through it.
    needs_max: bool = False
    tiling: Tiling | None = None
    score_mod: Formula | None = None
    captured: tuple[Captured, ...] = ()  # describes the tensors that the formulas of score_mod and the mask read
    split: Split | None = None  # how whole tensors are to be split over a mesh
    shard: Shard | None = None  # present when the tensors are already one rank's part
    key_shard: KeyShard | None = None  # present when that part has only some of the keys, as in a hop of a ring
    without: tuple[str, ...] = ()  # those of TUNED_PATHS that the Pallas kernels must not take
    rotary: Rotary | None = None  # only for self-attention with all of a row's tokens on one device

    def traced(self, binding: Binding, score_mod: Any) -> Settings:
        """Returns these settings with formulas for `score_mod` and for the mask's mods."""
        mask = None if self.mask is None else with_traced_mods(self.mask, binding.mask_mod)
        formula = None if score_mod is None else binding.score_mod(score_mod)
        return self._replace(mask=mask, score_mod=formula, captured=tuple(binding.captured))

    def placed(self, q: Shape) -> Shard:
        """Returns where queries of this shape lie in the whole call."""
        return self.shard or Shard(0, 0, 0, q[1], q[2])

    def placed_keys(self, k: Shape) -> KeyShard:
        """Returns where keys of this shape lie in the whole call."""
        return self.key_shard or KeyShard(0, k[2])

    def at_any_hop(self) -> Settings:
        """Returns the settings without a ring's offsets, which flex takes as operands so that one kernel serves all."""
        if (shard := self.shard) is None or self.key_shard is None:
            return self
        anywhere = Shard(shard.first_row, shard.first_head, 0, shard.heads, shard.q_len)
        return self._replace(shard=anywhere, key_shard=KeyShard(0, self.key_shard.k_len))

    def tracks_row_max(self) -> bool:
        """Says whether the softmax must subtract a running maximum. Under a small softcap, exp cannot overflow."""
        bounded = self.softcap is not None and self.softcap <= _LARGEST_SAFE_CAP and self.score_mod is None
        return self.needs_max or not bounded

    def has_relative_lse(self, dtype: Any) -> bool:
        """Says whether the Pallas kernels keep lse apart from the row's greatest score, for q of this dtype.

        Added to a score of -1e9, the log of the softmax's sum would be rounded away, and the backward pass would
        rebuild the wrong weights. Keeping them apart costs two operations for each score. So it is left out where
        scores come from bfloat16 products alone, whose own rounding is far coarser.
        """
        return self.score_mod is not None or (not str(dtype).endswith("bfloat16") and self.tracks_row_max())

    def returns_max(self, dtype: Any) -> bool:
        """Says whether the Pallas kernels' forward pass returns each row's greatest score."""
        return self.needs_max or self.has_relative_lse(dtype)

    def trained(self) -> list[int]:
        """Returns the places of the captured inputs that get a gradient."""
        return [place for place, each in enumerate(self.captured) if each.trained]


def check_mask(mask: Any, q: Shape, k: Shape) -> Mask | None:
    if mask is None:
        return None
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must come from megattn.masks, such as masks.causal(), got {type(mask).__name__}; "
            "give padding as negative segment_ids, a boolean array as masks.from_mod(lambda b, h, i, j: x[i, j]), "
            "a function as masks.from_mod(function), and a BlockMask as masks.from_block_mask(block_mask)"
        )
    check_fits(mask, q[1], q[2], k[2], q[0])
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
    return float(softcap) if softcap <= _LARGEST_USEFUL_CAP else None


def check_dropout(dropout: Any) -> float:
    if not 0 <= _number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return float(dropout)


def check_tiling(tiling: Any) -> Tiling | None:
    if tiling is not None and not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a megattn.Tiling, or None to choose one automatically, got {tiling!r}")
    return tiling


def _number(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):  # Real is slow to test
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    return float(value)
