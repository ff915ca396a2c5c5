"""Keeps a process-wide change in force only while some call needs it."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack


class SharedContext(ContextDecorator):
    """A context manager, or decorator, that several threads may enter at the same time.

    The first thread to enter also enters the context that `make` returns, and the last thread to leave exits it.
    Without this, a thread that finished early would undo the change while another still relied on it.
    """

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make, self._lock, self._stack, self._users = make, threading.Lock(), ExitStack(), 0
        atexit.register(self._stack.close)  # for a kept change, while the modules that it touched still exist

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._make())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()

    def keep(self) -> None:
        """Leaves the change in force for the rest of the process."""
        self.__enter__()
