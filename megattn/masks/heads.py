"""A mask for each query head."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from megattn.formulas.graph import Array
from megattn.masks.base import Mask, Trace
from megattn.masks.pairs import Bounds, Pairs, Rectangles, bounds_of_any


@dataclass(frozen=True, repr=False)
class PerHead(Mask):
    masks: tuple[Mask, ...]

    def allows(self, pairs: Pairs) -> Array:
        return allowed_by_own_mask(self.masks, pairs.head, pairs)

    def bounds(self, area: Rectangles) -> Bounds:
        if area.head is None:
            return bounds_of_any(mask._checked_bounds(area) for mask in dict.fromkeys(self.masks))
        if area.head >= len(self.masks):
            raise ValueError(f"per_head has {len(self.masks)} masks, so there is no head {area.head}")
        return self.masks[area.head]._checked_bounds(area)

    def _traced(self, trace: Trace) -> Mask:
        """Heads that share a mask object share its trace. A dictionary would not serve under torch.compile."""
        traced: list[Mask] = []
        for mask in self.masks:
            earlier = [done for place, done in enumerate(traced) if self.masks[place] is mask]
            traced.append(earlier[0] if earlier else mask._traced(trace))
        return PerHead(tuple(traced))

    def _children(self) -> tuple[Mask, ...]:
        return self.masks

    def _varies_by_head(self) -> bool:
        return True

    def _check(self, heads: int, q_len: int, k_len: int, batch: int = 0) -> None:
        if len(self.masks) != heads:
            raise ValueError(f"per_head has {len(self.masks)} masks for {heads} query heads: give one for each")
        super()._check(heads, q_len, k_len, batch)

    def __repr__(self) -> str:
        return f"per_head({list(self.masks)})"


def allowed_by_own_mask(masks: tuple[Mask, ...], index: Array, pairs: Pairs) -> Array:
    """Returns what `masks[index]` allows at each pair. Equal masks are evaluated only once."""

    def uses(mask: Mask) -> Array:
        return reduce(operator.or_, (index == place for place, own in enumerate(masks) if own == mask))

    return reduce(operator.or_, (uses(mask) & mask.allows(pairs) for mask in dict.fromkeys(masks)))


def per_head(masks: Iterable[Mask]) -> Mask:
    """Query head h uses `masks[h]`."""
    each = tuple(masks)
    if not each:
        raise ValueError("per_head needs one mask for each query head, got none")
    for head, mask in enumerate(each):
        if not isinstance(mask, Mask):
            raise TypeError(f"per_head takes masks from megattn.masks, got {mask!r} for head {head}")
    return PerHead(each)
