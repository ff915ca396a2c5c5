"""Where megattn keeps what it can make again."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

UNUSED_SECONDS = 30 * 24 * 3600  # after which a cached file is removed


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("MEGATTN_CACHE") or f"{home}/megattn").expanduser()


def make_private(folder: Path) -> None:
    """Creates a folder that only its owner may enter. One of megattn's own that exists already is closed too."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.parent == cache_folder():
        with contextlib.suppress(OSError):
            folder.chmod(0o700)


def remove_unused(folder: Path) -> None:
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file() and time.time() - max((status := path.stat()).st_atime, status.st_mtime) > UNUSED_SECONDS:
                path.unlink()
