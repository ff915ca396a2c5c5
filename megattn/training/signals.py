"""Lets a run finish its step and save when it is told to stop."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
from collections.abc import Iterator


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields a list to which SIGTERM, SIGHUP and Ctrl-C are added. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        # The terminal or the pipe may be gone, and a write to it would fail before the save.
        for stream in (1, 2) if number == signal.SIGHUP else ():
            if not stat.S_ISREG(os.fstat(stream).st_mode):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    # nohup ignores SIGHUP, and a shell's background job ignores SIGINT.
    heeded = [x for x in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(x) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, *heeded)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
