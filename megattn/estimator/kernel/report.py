"""What an estimate found, from the whole call down to each straight block of a kernel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from megattn.hardware.chips import CoreRates

_HOT = 0.02  # the share of a kernel's cycles from which a block is shown


@dataclass
class BasicBlock:
    """A straight run of bundles."""

    start: int
    cycles: int
    ops: Counter[str] = field(default_factory=Counter)  # by unit
    visits: int = 0

    def load(self, chip: CoreRates) -> dict[str, float]:
        """The share of this block's cycles for which each unit is busy."""
        rates = {"mxu": chip.mxu, "valu": chip.valu, "eup": chip.eup, "load": chip.load, "store": chip.store}
        return {unit: self.ops[unit] / rate / self.cycles for unit, rate in rates.items()}


@dataclass
class KernelEstimate:
    seconds: float
    issue_cycles: int
    stall_cycles: float
    dma_bytes: int
    blocks: list[BasicBlock]


@dataclass
class Estimate:
    """Print it for the time of each kernel, and the load on each unit in its hot blocks."""

    chip: CoreRates
    kernels: list[tuple[str, KernelEstimate]]
    xla_seconds: float  # the fusions and copies around the kernels
    temp_bytes: int  # HBM beyond arguments and results

    @property
    def ms(self) -> float:
        return 1e3 * (self.xla_seconds + sum(kernel.seconds for _, kernel in self.kernels))

    def __str__(self) -> str:
        lines = [f"{self.ms:.3f} ms, of which XLA {1e3 * self.xla_seconds:.3f}; {self.temp_bytes / 1e6:.0f} MB temp"]
        for name, kernel in self.kernels:
            stalled = kernel.stall_cycles / (kernel.stall_cycles + kernel.issue_cycles)
            megabytes = kernel.dma_bytes / 1e6
            lines.append(f"  {name}: {1e3 * kernel.seconds:.3f} ms, {megabytes:.0f} MB, {stalled:.0%} stalled")
            for block in kernel.blocks:
                if block.cycles * block.visits > _HOT * kernel.issue_cycles:
                    load = " ".join(f"{unit} {share:.0%}" for unit, share in block.load(self.chip).items())
                    lines.append(f"    {block.cycles} cycles x {block.visits}: {load}, {block.ops['spill']} spills")
        return "\n".join(lines)
