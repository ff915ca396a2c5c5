"""Measures how long a save holds training up when each request to the store takes 100 ms.

    python scripts/bench_saving.py

It exits with 1 unless a background save costs less than the copy of the tensors and one request together.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import fsspec
from fsspec.implementations.dirfs import DirFileSystem

from megattn.checkpoint import Checkpoints
from megattn.cli import main
from megattn.training.loop import Monitor

LATENCY = 0.1
REQUESTS = ("open", "cat_file", "pipe_file", "ls", "mv", "rm", "rm_file", "exists", "makedirs")
RUN = "train tiny device=cpu model.attention.hidden_size=384 train.steps=60 train.checkpoint_every=10 sample.tokens=0"
RUN += " train.batch_size=4 data.validation_fraction=0 train.checkpoint_dir=distant://checkpoints"


class Distant(DirFileSystem):
    """The working directory, as a bucket that is far away."""

    protocol, cachable = "distant", False

    def __init__(self, **_: Any) -> None:
        super().__init__(".", fsspec.filesystem("file"))

    def __getattribute__(self, name: str) -> Any:
        if name in REQUESTS:
            time.sleep(LATENCY)
        return super().__getattribute__(name)


@contextlib.contextmanager
def timing(owner: type, name: str, calls: list[tuple[float, tuple[Any, ...]]]) -> Iterator[None]:
    method: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(method)
    def timed(*arguments: Any, **options: Any) -> Any:
        start, result = time.perf_counter(), method(*arguments, **options)
        calls.append((time.perf_counter() - start, arguments))
        return result

    with mock.patch.object(owner, name, timed):
        yield


def measure(background: bool) -> dict[str, float]:
    """Returns medians in seconds. The last save is left out, because it is never in the background."""
    saves, checks, copies = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        timing(Checkpoints, "save", saves),
        timing(Monitor, "measure", checks),
    ):
        if main([*RUN.split(), f"train.save_in_background={background}"]):
            sys.exit(1)
    tensors = saves[0][1][2].values()
    for _ in range(5):
        start, copied = time.perf_counter(), [tensor.detach().clone() for tensor in tensors]
        copies.append(time.perf_counter() - start)
    times = {name: [seconds for seconds, _ in calls[:-1]] for name, calls in (("save", saves), ("check", checks))}
    medians = {name: statistics.median(values) for name, values in (times | {"copy": copies}).items()}
    return medians | {"bytes": sum(tensor.nbytes for tensor in copied)}


if __name__ == "__main__":
    fsspec.register_implementation("distant", Distant)
    waiting, going_on = measure(False), measure(True)
    print(f"\nA checkpoint of {going_on['bytes'] / 2**20:.0f} MiB, with {LATENCY * 1e3:.0f} ms for each request:")
    print(f"  a plain copy of its tensors takes {going_on['copy'] * 1e3:.0f} ms")
    print(f"  a background save holds the step up for {going_on['save'] * 1e3:.0f} ms")
    print(f"  a foreground save holds it up for {waiting['save'] * 1e3:.0f} ms")
    print(f"  the check for divergence before either takes {going_on['check'] * 1e3:.0f} ms")
    sys.exit(going_on["save"] >= going_on["copy"] + LATENCY)
