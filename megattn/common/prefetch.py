"""Reads in threads what the caller is about to need."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextlib.contextmanager
def read_ahead(
    read: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    threads: int,
    room: int,
    size: Callable[[Item], int] = lambda _: 1,
) -> Iterator[Iterator[Result]]:
    """Yields an iterator over `read(item)`, in order. An error is raised when its item's turn comes.

    The sizes of the items that are held at once add up to at most `room`, unless one alone is larger.
    """

    def results() -> Iterator[Result]:
        begun, used = collections.deque[tuple[Future[Result], int]](), 0
        for item in items:
            while begun and used + size(item) > room:
                used -= begun[0][1]
                yield begun.popleft()[0].result()
            begun.append((pool.submit(read, item), size(item)))
            used += size(item)
        while begun:
            yield begun.popleft()[0].result()

    pool = ThreadPoolExecutor(threads, "megattn-read")
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
