"""What saving and loading share. torch.distributed.checkpoint decides which process moves which part of a tensor."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch.distributed import checkpoint as dcp
from torch.futures import Future


class Storage:
    """The methods that both StorageWriter and StorageReader require, beyond reading and writing."""

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return False  # torch should never pick this layer from a path alone

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans


def done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Unwraps the CheckpointException with which torch tells all processes of a failure, and raises the cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|The function definition for SavePlanner")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None
