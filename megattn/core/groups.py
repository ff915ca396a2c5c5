"""The tiles and the work of a grouped matmul, in which each run of rows meets its own expert's matrix."""

from __future__ import annotations

from typing import NamedTuple

from megattn.hardware.chips import LANES, MIB

_MATRIX_BYTES = 4 * MIB  # of one tile. Two of those and the rows' tiles fit the least VMEM that a kernel gets.
_ROWS_PER_TILE = 16  # A tile on the edge of two groups is computed twice, so a mean group should fill many.


class Grouped(NamedTuple):
    """One device's [rows, inputs] x [groups, inputs, outputs]. `of_weights` is the product for the last's gradient."""

    rows: int
    groups: int
    inputs: int
    outputs: int
    itemsize: int
    of_weights: bool = False

    @property
    def tiles(self) -> tuple[int, int, int]:
        fitting = [n for n in (2 * LANES, 4 * LANES) if n * self.groups * _ROWS_PER_TILE <= self.rows]
        elements = _MATRIX_BYTES // (self.itemsize + 2 * self.of_weights)  # That pass also holds float32 sums.
        inputs = _even_tile(self.inputs, 1024 if self.of_weights else 4096 // self.itemsize)
        outputs = _even_tile(self.outputs, min(elements // inputs // LANES * LANES, 2048 // self.itemsize))
        return max(fitting, default=LANES), inputs, outputs

    @property
    def needed_flops(self) -> float:
        return 2.0 * self.rows * self.inputs * self.outputs

    @property
    def most_work(self) -> tuple[float, float]:
        """The FLOPs and the bytes under the worst routing, in which every group starts inside a tile."""
        m, k, n = self.tiles
        visits, of_k, of_n = -(-self.rows // m) + self.groups - 1, -(-self.inputs // k), -(-self.outputs // n)
        matrix, left, right = self.inputs * self.outputs, visits * m * self.inputs, visits * m * self.outputs
        if self.of_weights:
            elements = left * of_n + right * of_k + matrix * self.groups
        else:  # A matrix stays on the core from one visit to the next only if it is one tile deep.
            elements = left * of_n + right + matrix * (self.groups if of_k == 1 else visits)
        return 2.0 * visits * m * of_k * k * of_n * n, float(elements * self.itemsize)


def _even_tile(size: int, most: int) -> int:
    count = -(-size // most)
    return size if count == 1 else -(-size // (count * LANES)) * LANES
