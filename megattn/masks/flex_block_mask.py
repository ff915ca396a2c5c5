"""Turns a FlexAttention BlockMask into a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from megattn.formulas.graph import Array
from megattn.masks.base import Mask, Trace
from megattn.masks.block_layout import blocks
from megattn.masks.heads import allowed_by_own_mask, per_head
from megattn.masks.mask_mod import from_mod
from megattn.masks.pairs import Bounds, Pairs, Rectangles, bounds_of_any


@dataclass(frozen=True, repr=False)
class PerRow(Mask):
    """Holds a mask for each batch row, or one for all rows. It serves only the lengths that it was made for."""

    masks: tuple[Mask, ...]
    lengths: tuple[int, int]

    def allows(self, pairs: Pairs) -> Array:
        if len(set(self.masks)) == 1:
            return self.masks[0].allows(pairs)
        return allowed_by_own_mask(self.masks, pairs.batch, pairs)

    def bounds(self, area: Rectangles) -> Bounds:
        return bounds_of_any(mask.bounds(area) for mask in dict.fromkeys(self.masks))

    def _children(self) -> tuple[Mask, ...]:
        return self.masks

    def _traced(self, trace: Trace) -> Mask:
        return self  # it holds only layouts

    def _check(self, heads: int, q_len: int, k_len: int, batch: int = 0) -> None:
        if (q_len or k_len) and (q_len, k_len) != self.lengths:
            raise ValueError(f"the BlockMask is for the lengths {self.lengths}, got {(q_len, k_len)}: make a new one")
        if batch and len(self.masks) not in (1, batch):
            raise ValueError(f"the BlockMask is for {len(self.masks)} batch rows, got {batch}: make a new one")
        super()._check(heads, q_len, k_len, batch)

    def __repr__(self) -> str:
        return self.masks[0].__repr__() if len(self.masks) == 1 else f"<layouts for {len(self.masks)} batch rows>"


def from_block_mask(block_mask: Any) -> Mask:
    """Allows the pairs that FlexAttention would score: all in full blocks, and in the others what mask_mod allows.

    The blocks are copied to the host now, and each new layout compiles anew. Where they only follow from the mask_mod,
    `from_mod` is cheaper.
    """
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(
            f"from_block_mask takes a BlockMask, got {type(block_mask).__name__}; a function goes to from_mod"
        )
    sizes, lengths = block_mask.BLOCK_SIZE, tuple(block_mask.seq_lengths)
    mod = from_mod(block_mask.mask_mod)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, sizes, lengths)
    if block_mask.full_kv_num_blocks is None:
        return partial & mod
    return _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, sizes, lengths) | (partial & mod)


def _listed(counts: Any, indices: Any, sizes: tuple[int, ...], lengths: tuple[int, int]) -> Mask:
    """Returns a mask of the blocks that one of a BlockMask's lists names."""
    counts, indices = counts.cpu().numpy(), indices.cpu().numpy()
    indices = indices.reshape((1,) * (4 - indices.ndim) + indices.shape)
    *place, slot = np.nonzero(np.arange(indices.shape[3]) < counts.reshape(*indices.shape[:3], 1))
    cells = np.zeros((*indices.shape[:3], max(-(-lengths[1] // sizes[1]), indices.max() + 1)), bool)
    cells[*place, indices[*place, slot]] = True

    # The blocks must be square. The layout is kept from being square, so that its rows count from the first query.
    sizes = tuple(map(min, sizes, lengths))
    cut = [size for size, length in zip(sizes, lengths, strict=True) if size < length]
    side = math.gcd(*cut) if cut else max(lengths)
    rows, columns = (np.arange(0, length, side) // size for size, length in zip(sizes, lengths, strict=True))
    cells = np.pad(cells[:, :, rows][..., columns], [(0, 0)] * 3 + [(0, int(len(rows) == len(columns)))])

    def of_row(layouts: np.ndarray) -> Mask:
        each = [blocks(layout, side) for layout in layouts]
        return each[0] if len(set(each)) == 1 else per_head(each)

    return PerRow(tuple(map(of_row, cells)), lengths)
