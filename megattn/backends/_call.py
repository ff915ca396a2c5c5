"""The one interface between `attention()` and its back ends: `attend(Call) -> Result`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from megattn._spec import Spec

if TYPE_CHECKING:
    from megattn.parallel import Sharding


@dataclass(frozen=True)
class Call:
    """Checked inputs on one device, with one floating dtype and one batch size, and no empty dimension."""

    q: Tensor  # [B, H, Sq, D]
    k: Tensor  # [B, G, Sk, D]
    v: Tensor  # [B, G, Sk, Dv]
    spec: Spec
    q_ids: Tensor | None = None  # int32 or int64 [B, Sq]; negative for padding
    k_ids: Tensor | None = None  # the same dtype, [B, Sk]
    seed: Tensor | None = None  # int32 [2], present when spec.dropout > 0
    sharding: Sharding | None = None


class Result(NamedTuple):
    """A query that sees no key has output 0, and -inf for both statistics."""

    out: Tensor  # [B, H, Sq, Dv] in q's dtype
    lse: Tensor | None  # [B, H, Sq] in float32 (float64 for float64 inputs); may be None unless spec.needs_lse
    max_logit: Tensor | None  # the same, with no gradient; may be None unless spec.needs_max
