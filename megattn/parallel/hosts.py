"""Coordinates the processes of a run on the few things that they must agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


class Hosts:
    """The processes of torch.distributed's default group, or just this process if there is no group.

    They communicate over gloo on the CPU, so no method here waits for an accelerator. Each instance has a group of
    its own, so two threads may each use one.
    """

    def __init__(self) -> None:
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.is_first = self.index == 0  # the first process does the logging
        self._group = dist.new_group(backend="gloo") if self.count > 1 else None

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any process."""
        votes = torch.tensor(int(flag))
        if self.count > 1:
            dist.all_reduce(votes, group=self._group)
        return bool(votes)

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Takes this process's row [1, N], and returns the rows of all processes."""
        rows = [row.clone() for _ in range(self.count)]
        if self.count > 1:
            dist.all_gather(rows, row, group=self._group)
        return torch.cat(rows)

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Runs `compute` on the first process only. Every process then returns its result, or raises its error."""
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = compute()
            except Exception as error:
                outcome[1] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def to_first(self, compute: Callable[[], Value]) -> list[Value]:
        """Runs `compute` everywhere. The first process gets all results, and every process raises the first error."""
        own: tuple[Any, Exception | None]
        try:
            own = compute(), None
        except Exception as error:
            own = None, error
        outcomes: list[Any] = [own] * self.count if self.is_first else []
        if self.count > 1:
            dist.gather_object(own, outcomes or None, dst=0, group=self._group)
        failure = self.from_first(lambda: next((error for _, error in outcomes if error is not None), None))
        if failure is not None:
            raise failure
        return [value for value, _ in outcomes]

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
