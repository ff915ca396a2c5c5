"""Keeps the token cache from growing for ever. It never removes an entry that a run is using.

Each data set has a file NAME.set that lists its latest entries, and each open one a locked file NAME.use.
"""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

import filelock

from megattn.common.cache_folder import UNUSED_SECONDS

_OWN = re.compile(r"[0-9a-f]{32}\.(tokens|digest|set|.*\.partial)")  # The folder may hold the user's files too.


class Hold:
    """Keeps some entries in the cache for as long as this object lives. A cache that is complete may be read-only."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder, self._names = folder, set(names)
        self._path = folder / f"{uuid.uuid4().hex}.use"
        self._lock = filelock.FileLock(f"{self._path}.lock", thread_local=False)
        with contextlib.suppress(OSError):
            self._lock.acquire()
            self._path.write_text("\n".join(self._names))

    def prune(self, data_set: str, most_bytes: float) -> None:
        """Removes what the set's earlier files gave, what has long been unused, and the oldest entries past a size."""
        with contextlib.suppress(OSError):
            marker = self._folder / f"{data_set}.set"
            replaced = _names_in([marker]) - self._names
            marker.write_text("\n".join(self._names))
            replaced -= _names_in(self._folder.glob("*.set"))
            for name in self._names:
                (self._folder / f"{name}.tokens").touch()
            used = _names_in(path for path in self._folder.glob("*.use") if _is_held(path))
            files = [(path.stat(), path) for path in self._folder.iterdir() if _OWN.fullmatch(path.name)]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                if path.stem in used:
                    continue
                most_bytes -= status.st_size * (path.suffix == ".tokens" and path.stem not in replaced)
                is_spare = path.suffix == ".tokens" and (path.stem in replaced or most_bytes < 0)
                if is_spare or time.time() - status.st_mtime > UNUSED_SECONDS:
                    path.unlink(missing_ok=True)


def _names_in(lists: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for path in lists:
        with contextlib.suppress(FileNotFoundError):
            names.update(path.read_text().split())
    return names


def _is_held(path: Path) -> bool:
    """Removes the file if its run has ended."""
    try:
        with filelock.FileLock(f"{path}.lock", timeout=0):
            path.unlink(missing_ok=True)
    except filelock.Timeout:
        return True
    Path(f"{path}.lock").unlink(missing_ok=True)
    return False
