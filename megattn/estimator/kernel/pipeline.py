"""Schedules one basic block on the units of a core, as a stand-in for the second half of the TPU compiler."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from megattn.estimator.kernel.instructions import Instruction
from megattn.estimator.kernel.report import BasicBlock
from megattn.hardware.chips import Chip

# These are assumptions, in cycles, and were not fitted.
_LATENCY = {"valu": 2, "eup": 10, "xlu": 100, "load": 4, "store": 4, "scalar": 2}
_BRANCH = 5
_REGISTERS, _SCALAR_SLOTS = 64, 2


class _Slots:
    """The issue slots of one unit."""

    def __init__(self, per_cycle: float) -> None:
        self.per_cycle = per_cycle
        self._later: dict[int, int] = {}  # For each taken slot, a later one that may be free.

    def take(self, earliest: float, count: int) -> float:
        """Takes the first free slots from that cycle on, and returns the cycle of the last."""
        slot = math.ceil(earliest * self.per_cycle)
        for _ in range(count):
            passed = []
            while slot in self._later:
                passed.append(slot)
                slot = self._later[slot]
            self._later.update(dict.fromkeys((*passed, slot), slot + 1))
        return slot / self.per_cycle


class _MatrixUnits:
    """Each latch goes to the unit with the least work so far. A unit runs its matmuls in the program's order."""

    def __init__(self, count: int, rows_per_cycle: float, latch_cycles: float) -> None:
        self._cycles_per_row, self._latch_cycles, self._current = count / rows_per_cycle, latch_cycles, 0
        self._free, self._latched, self._rows = [0.0] * count, [0.0] * count, [0] * count

    def latch(self, earliest: float, rows: int) -> float:
        """A latch may overlap the matmul before it, but no earlier one. Returns when it is complete."""
        unit = self._current = self._rows.index(min(self._rows))
        self._rows[unit] += rows
        self._latched[unit] = max(max(earliest, self._latched[unit]) + self._latch_cycles, self._free[unit])
        return self._latched[unit]

    def multiply(self, earliest: float, rows: int) -> tuple[float, float]:
        """Returns when the first row enters, and when the last one has."""
        start = max(earliest, self._free[self._current])
        self._free[self._current] = start + rows * self._cycles_per_row
        return start, self._free[self._current]


def schedule(instructions: Sequence[Instruction], chip: Chip) -> BasicBlock:
    """Gives each instruction, in the program's order, the first free slot after its inputs are ready."""
    rates, fitted = chip.rates, chip.pipeline
    assert rates is not None and fitted is not None
    widths = rates.per_cycle | {"valu": fitted.valu, "scalar": _SCALAR_SLOTS}
    slots, matrix = (
        {unit: _Slots(widths[unit]) for unit in _LATENCY},
        _MatrixUnits(fitted.mxus, 8 * rates.mxu, chip.mxu / 4),
    )
    ready, last_use, work = dict[Instruction, float](), dict[Instruction, float](), Counter[str]()
    for each in instructions:
        inputs = [x for x in each.inputs if x.block == each.block]
        issue = done = max([ready[x] for x in inputs], default=0.0)
        if each.unit == "latch":
            done = matrix.latch(issue, each.count)
        elif each.unit == "mxu":
            issue, done = matrix.multiply(issue, each.count)
            done += fitted.matmul_latency
        elif each.count:
            issue = slots[each.unit].take(issue, each.count)
            done = issue + _LATENCY[each.unit]
        ready[each] = last_use[each] = done
        last_use.update({x: issue for x in inputs if issue > last_use[x]})
        work[each.unit] += each.count // 8 if each.unit == "mxu" else each.count

    # The registers hold the values that live shortest. The others are stored, and loaded again.
    length = max(ready.values(), default=0.0)
    lives = np.sort([last_use[x] - ready[x] for x in instructions if x.unit in ("valu", "eup", "result")])
    spills = int((np.cumsum(lives) > _REGISTERS * length).sum())
    work.update(load=spills, store=spills, spill=spills)
    busiest = max(work[unit] / width for unit, width in widths.items())
    return BasicBlock(round(max(length, busiest) + fitted.spill * spills) + _BRANCH, work)
