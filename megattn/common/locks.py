"""Keeps a second run out of a folder that a run is writing to."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
from fsspec import AbstractFileSystem

from megattn.common.errors import InputError

LEASE_VERSION = 1
_RENEWAL_SECONDS = 3.0
_EXPIRY_SECONDS = 20.0


@contextlib.contextmanager
def locked(file: Path, setting: str) -> Iterator[None]:
    """Holds a lock on a local file. The operating system frees it when the process ends, however that happens.

    The file, and any folder that was made only for it, is removed afterwards, so that a refused run leaves no trace.
    """
    made = [folder for folder in file.absolute().parents if not folder.exists()]
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(file.parent, setting) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


class Lease:
    """Stands in for a lock in a bucket, which has none. It is a file that its holder rewrites every few seconds.

    A file that stops changing belongs to a dead run. That test needs neither host names nor clocks that agree.
    """

    def __init__(self, fs: AbstractFileSystem, file: str, location: str, setting: str) -> None:
        self._fs, self._file, self._location, self._setting = fs, file, location, setting
        self._run, self._renewals = uuid.uuid4().hex, 0
        self._busy, self._done = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Lease:
        if (found := self._read()) is not None:
            print(f"Waiting up to {_EXPIRY_SECONDS:.0f} s to see if a run still uses {self._location}", file=sys.stderr)
            deadline = time.monotonic() + _EXPIRY_SECONDS
            while (now := self._read()) == found and time.monotonic() < deadline:
                time.sleep(_RENEWAL_SECONDS / 2)
            if now not in (found, None):
                raise _in_use(self._location, self._setting)
        self._write()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # A lease that stays behind only delays the next run.
            if self._is_ours():
                self._fs.rm_file(self._file)

    def confirm(self) -> None:
        """Raises if another run has taken the folder, as it may if both began at once or this one stalled."""
        with self._busy:
            if not self._is_ours():
                raise InputError(
                    f"another run has taken over {self._location}, so this one stops and changes nothing there: "
                    f"give each run its own {self._setting}"
                )

    def _keep_renewing(self) -> None:
        while not self._done.wait(_RENEWAL_SECONDS):
            # Each file system has its own errors for a lost connection, and the next renewal may well succeed.
            with self._busy, contextlib.suppress(Exception):
                if self._is_ours():
                    self._write()

    def _is_ours(self) -> bool:
        return self._run.encode() in (self._read() or b"")

    def _read(self) -> bytes | None:
        self._fs.invalidate_cache()
        try:
            return bytes(self._fs.cat_file(self._file))
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        self._renewals += 1
        holder = {"run": self._run, "host": socket.gethostname(), "process": os.getpid(), "renewals": self._renewals}
        self._fs.pipe_file(self._file, json.dumps({"version": LEASE_VERSION, **holder}).encode())


def _in_use(folder: object, setting: str) -> InputError:
    return InputError(f"{folder} is in use by another run: stop that run, or give this one another {setting}")
