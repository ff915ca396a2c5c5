"""Words a failed write, since the operating system's own message often lacks the path and never gives the fix."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from megattn.common.errors import InputError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: object, setting: str) -> Iterator[None]:
    """Turns an OSError into a message that names `path`, and the `setting` that chooses where it lies."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} could not be written ({error}): {remedy(error, setting)}") from None


def remedy(error: OSError, setting: str) -> str:
    first = "free some space there" if error.errno in _FULL else "make sure that you may write there"
    return f"{first}, or set {setting} to another folder"
