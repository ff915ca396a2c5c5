"""Executes the scalar half of a kernel's schedule, so that branches, trip counts and DMAs match the real chip's.

Vector instructions are only counted. All DMAs share one FIFO queue that runs at HBM bandwidth, and waiting for an
unfinished DMA stalls the core. Anything that cannot be simulated, such as a branch on vector data, raises an error
instead of being guessed.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from megattn.estimator.kernel.hlo import words
from megattn.estimator.kernel.program import parse
from megattn.estimator.kernel.report import KernelEstimate
from megattn.hardware.chips import CoreRates

_WORD = 0xFFFFFFFF


def run(
    schedule: str, operands: Sequence[np.ndarray | None], layouts: Sequence[str], chip: CoreRates
) -> KernelEstimate:
    """Simulates one kernel's schedule, and returns its time and traffic.

    `operands` must hold the real value of every operand that reaches scalar memory. The others may be None.
    """
    program, core = parse(schedule), _Core(operands, layouts, chip)
    registers: dict[str, Any] = defaultdict(int)
    calls = {"operand": core.operand, "dma": core.dma, "wait": core.wait}
    scope = {"r": registers, "m": core.memory, "M": _WORD, "_": None, **calls}
    while registers["pc"] in program:
        block, code = program[registers["pc"]]
        registers["pc"] += block.cycles
        exec(code, scope)  # the code was translated from a schedule that this process's own compiler wrote
        block.visits += 1
        core.issued += block.cycles
    if any(core.pending.values()):
        raise RuntimeError("a DMA was never waited for: the interpretation went wrong")
    blocks = [block for block, _ in program.values()]
    return KernelEstimate((core.issued + core.stalled) / chip.hz, core.issued, core.stalled, core.moved, blocks)


class _Core:
    """The state of the simulated core: its clock, its scalar memory and its DMA queue.

    Times are in cycles, and an `offset` counts from the start of the current basic block.
    """

    def __init__(self, operands: Sequence[np.ndarray | None], layouts: Sequence[str], chip: CoreRates) -> None:
        self.operands, self.layouts, self.chip = operands, layouts, chip
        self.memory: dict[int, int] = defaultdict(int)
        # For each semaphore, this holds the size and the arrival time of every DMA that has not been waited for.
        self.pending: dict[int, deque[tuple[int, float]]] = defaultdict(deque)
        self.issued, self.stalled, self.queue_free, self.moved = 0, 0.0, 0.0, 0

    def operand(self, index: int, by_value: bool) -> int | None:
        """Returns an operand as the kernel gets it: by value if it has one element, or else as a made-up address."""
        if not by_value:
            return index << 8 | 1
        return None if (value := self.operands[index]) is None else int(value.item()) & _WORD

    def dma(self, offset: int, kind: str, source: int, size: int, target: int, semaphore: int) -> None:
        if kind.endswith("to_smem"):
            index = source >> (8 if source & 1 else 12)  # some chips scale the pointer by 16
            if (value := self.operands[index]) is None:
                raise ValueError(f"operand {index} goes to scalar memory, so its value is needed: pass a real array")
            self.memory.update(enumerate(words(value, self.layouts[index]), target))
        nbytes = size * self.chip.dma_unit * ("hbm" in kind or "general" in kind)
        self.moved += nbytes
        start = self.issued + self.stalled + offset + self.chip.dma_latency * self.chip.hz
        self.queue_free = max(self.queue_free, start) + nbytes / self.chip.hbm * self.chip.hz
        self.pending[semaphore].append((size, self.queue_free))

    def wait(self, offset: int, semaphore: int, size: int) -> None:
        while size > 0:
            if not self.pending[semaphore]:
                raise RuntimeError("a wait has no DMA to wait for: the interpretation went wrong")
            done, arrival = self.pending[semaphore].popleft()
            if done > size:  # a semaphore is only a counter, so DMAs of unequal size can share one
                self.pending[semaphore].appendleft((done - size, arrival))
            size -= done
            self.stalled += max(0.0, arrival - (self.issued + self.stalled + offset))
