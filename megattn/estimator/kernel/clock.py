"""A core's clock and its queue of transfers, on which both front ends run a kernel."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from megattn.estimator.kernel.report import BasicBlock, KernelEstimate
from megattn.hardware.chips import CoreRates


class Clock:
    """Times are in cycles. An `offset` counts from the start of the basic block that is running."""

    def __init__(self, rates: CoreRates) -> None:
        self.rates = rates
        self.issued, self.stalled, self.moved, self._queue_free = 0, 0.0, 0, 0.0
        # For each semaphore, this holds the size and the arrival time of every DMA that has not been waited for.
        self._pending: dict[Hashable, deque[tuple[int, float]]] = defaultdict(deque)

    def run(self, block: BasicBlock) -> None:
        block.visits += 1
        self.issued += block.cycles

    def start(self, semaphore: Hashable, size: int, hbm_bytes: int, offset: int = 0) -> None:
        """Queues a DMA, which adds `size` to the semaphore when it ends. All share the bandwidth of HBM."""
        self.moved += hbm_bytes
        start = self.issued + self.stalled + offset + self.rates.dma_latency * self.rates.hz
        self._queue_free = max(self._queue_free, start) + hbm_bytes / self.rates.hbm * self.rates.hz
        self._pending[semaphore].append((size, self._queue_free))

    def wait(self, semaphore: Hashable, size: int, offset: int = 0) -> None:
        pending = self._pending[semaphore]
        while size > 0:
            if not pending:
                raise RuntimeError("a wait has no DMA to wait for: the interpretation went wrong")
            done, arrival = pending.popleft()
            if done > size:  # a semaphore is only a counter, so DMAs of unequal size can share one
                pending.appendleft((done - size, arrival))
            size -= done
            self.stalled += max(0.0, arrival - (self.issued + self.stalled + offset))

    def under_way(self, semaphore: Hashable) -> int:
        return len(self._pending[semaphore])

    def stop(self, blocks: Sequence[BasicBlock]) -> KernelEstimate:
        if any(self._pending.values()):
            raise RuntimeError("a DMA was never waited for: the interpretation went wrong")
        seconds = (self.issued + self.stalled) / self.rates.hz
        return KernelEstimate(seconds, self.issued, self.stalled, self.moved, list(blocks))
