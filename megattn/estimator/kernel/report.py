"""The results of an estimate, from the whole call down to each basic block of a kernel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from megattn.hardware.chips import CoreRates

# torchtitan reports that a kernel of this many bundles fits tpu7x's instruction memory, and that one of 81,000 ran 3.5
# times slower. The estimator does not model the fetching of code.
MOST_BUNDLES = 53_000
METHODS = {"compiler": "the TPU compiler's schedule", "layout": "Mosaic's layout passes"}
_HOT = 0.02  # a block is printed only if it takes more than this share of its kernel's cycles


@dataclass
class BasicBlock:
    """A run of bundles that always executes from start to end."""

    cycles: int
    ops: Counter[str] = field(default_factory=Counter)  # the number of operations on each unit
    visits: int = 0

    def load(self, chip: CoreRates) -> dict[str, float]:
        """Returns, for each unit, the share of this block's cycles in which the unit is busy."""
        return {unit: self.ops[unit] / rate / self.cycles for unit, rate in chip.per_cycle.items()}


@dataclass
class KernelEstimate:
    seconds: float
    issue_cycles: int
    stall_cycles: float
    dma_bytes: int
    blocks: list[BasicBlock]

    @property
    def bundles(self) -> int:
        """The size of the kernel's code."""
        return sum(block.cycles for block in self.blocks)


@dataclass
class Estimate:
    """The estimated cost of one call. Printing it shows each kernel's time, and the unit loads in its hot blocks."""

    chip: CoreRates
    kernels: list[tuple[str, KernelEstimate]]
    xla_seconds: float  # the time of the fusions and copies around the kernels
    temp_bytes: int  # the HBM needed beyond the arguments and results
    method: str  # a key of METHODS

    @property
    def ms(self) -> float:
        return 1e3 * (self.xla_seconds + sum(kernel.seconds for _, kernel in self.kernels))

    def __str__(self) -> str:
        lines = [f"{self.ms:.3f} ms, of which XLA {1e3 * self.xla_seconds:.3f}; {self.temp_bytes / 1e6:.0f} MB temp"]
        lines[0] += f". Estimated from {METHODS[self.method]}."
        for name, kernel in self.kernels:
            stalled = kernel.stall_cycles / (kernel.stall_cycles + kernel.issue_cycles)
            megabytes = kernel.dma_bytes / 1e6
            size = f"{kernel.bundles:,} bundles" + ", which may overflow instruction memory" * (
                kernel.bundles > MOST_BUNDLES
            )
            lines.append(f"  {name}: {1e3 * kernel.seconds:.3f} ms, {megabytes:.0f} MB, {stalled:.0%} stalled, {size}")
            for block in kernel.blocks:
                if block.cycles * block.visits > _HOT * kernel.issue_cycles:
                    load = " ".join(f"{unit} {share:.0%}" for unit, share in block.load(self.chip).items())
                    lines.append(f"    {block.cycles} cycles x {block.visits}: {load}, {block.ops['spill']} spills")
        return "\n".join(lines)
