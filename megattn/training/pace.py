"""Times the steps, and works out a run's throughput, its MFU and the time that it has left."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator

from megattn.training.flops import Work

_RATE_STEPS = 10  # throughput is averaged over several steps, because the device runs behind the host
_COMPILING_STEPS = 2


class Pace:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start, self._paused = clock, clock(), 0.0
        self._marks = collections.deque([(0, 0.0, 0.0)], _RATE_STEPS + 1)  # tokens, FLOPs and seconds so far, by step
        self._steps, self._since = 0, (0, self._start)  # the step and the time from which the time left is projected

    def add_step(self, work: Work, steps_left: int) -> dict[str, float]:
        """Notes that a step has ended, and returns its metrics."""
        now, (tokens, flops, _) = self._clock(), self._marks[-1]
        self._marks.append((tokens + work.counts["tokens"], flops + work.flops, now - self._start - self._paused))
        count, flops, seconds = (last - first for first, last in zip(self._marks[0], self._marks[-1], strict=True))
        metrics = {"tokens_per_second": round(count / seconds, 1), "tflops_per_second": flops / seconds / 1e12}
        if work.peak is not None:
            metrics["mfu"] = flops / seconds / work.peak

        self._steps += 1
        step, then = self._since
        metrics["seconds_left"] = round((now - then) / (self._steps - step) * steps_left, 1)
        if self._steps <= _COMPILING_STEPS:
            self._since = self._steps, now
        return metrics

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts towards the time left, but not against the throughput."""
        start = self._clock()
        yield
        self._paused += self._clock() - start
