"""A mask given as a boolean layout of blocks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from megattn.formulas.graph import Array
from megattn.masks.base import CountsTokens, Mask, whole_number
from megattn.masks.pairs import Bounds, Pairs, Rectangles


@dataclass(frozen=True, repr=False)
class Blocks(Mask, CountsTokens):
    bits: str  # the layout, packed and in hexadecimal, so that it hashes and is written like any other field
    shape: tuple[int, int]
    block_size: int

    @cached_property
    def table(self) -> np.ndarray:
        """The layout, below one extra row of False that serves the queries that sit before the first key."""
        cells = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8), count=self.shape[0] * self.shape[1])
        return np.pad(cells.reshape(self.shape).astype(bool), [(1, 0), (0, 0)])

    @cached_property
    def summed_area(self) -> np.ndarray:
        return np.pad(self.table.cumsum(0, dtype=np.int32).cumsum(1, dtype=np.int32), [(1, 0), (1, 0)])

    @property
    def _square(self) -> bool:
        return self.shape[0] == self.shape[1]

    def row(self, query: Array, offset: int) -> Array:
        """Returns each query's row of `table`."""
        return ((query + (offset if self._square else 0)) // self.block_size + 1).clip(0, self.shape[0])

    def allows(self, pairs: Pairs) -> Array:
        return pairs.lookup(self, self.table, self.row(pairs.query, pairs.offset), pairs.key, self.block_size)

    def bounds(self, area: Rectangles) -> Bounds:
        if area.library.module is not np:  # The tiles are being narrowed on a device. The static tables have these.
            return Bounds(area.first_key >= 0, area.first_key < 0)
        return self.covered(self.summed_area, *area[1:6])

    def covered(self, sums: Array, first: Array, last: Array, first_key: Array, last_key: Array, offset: int) -> Bounds:
        """Counts the True cells under each rectangle. `sums` is `summed_area`, as an array of the others' library."""
        top, bottom = self.row(first, offset), self.row(last, offset) + 1
        left, right = ((key // self.block_size).clip(0, self.shape[1] - 1) for key in (first_key, last_key))
        right = right + 1
        count = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return Bounds(count > 0, count == (bottom - top) * (right - left))

    def _check(self, heads: int, q_len: int, k_len: int, batch: int = 0) -> None:
        rows, columns = (-(-length // self.block_size) for length in (q_len, k_len))
        if self.shape[1] < columns or (not self._square and self.shape[0] < rows):
            raise ValueError(
                f"a {self.shape[0]} x {self.shape[1]} layout of blocks of {self.block_size} does not cover "
                f"{q_len} queries and {k_len} keys: it needs {rows} x {columns} blocks"
            )

    def __repr__(self) -> str:
        return f"blocks(<{self.shape[0]} x {self.shape[1]}>, {self.block_size})"

    def _by_row(self) -> type:
        return RowBlocks if type(self) is Blocks else type(self)


class RowBlocks(Blocks):
    """A layout that counts from the start of the row, whatever its documents are."""


def blocks(layout: Any, block_size: int) -> Mask:
    """Queries of block i see the keys of block j where `layout[i, j]` is True. The layout is copied.

    A square layout describes self-attention, so fewer queries than keys take its last rows, as with the other masks.
    The rows of any other layout count from the first query. With segment ids, each document has the layout to itself.
    """
    cells = np.asarray(layout)
    if cells.ndim != 2 or not cells.size:
        raise ValueError(
            f"a block layout must be a 2-D array with at least one block, got shape {cells.shape}; "
            "for one layout a head, use per_head([blocks(...), ...])"
        )
    if cells.dtype != bool and not np.isin(cells, (0, 1)).all():
        raise ValueError(f"a block layout must hold True and False, or 1 and 0, got {np.setdiff1d(cells, (0, 1))[0]}")
    rows, columns = cells.shape
    return Blocks(
        np.packbits(cells.astype(bool)).tobytes().hex(), (rows, columns), whole_number("block_size", block_size, 1)
    )
