"""Opens folders and buckets, and reads text from files in any Unicode encoding and with any line ending.

Every failure to reach a store becomes an OSError. gcsfs, for one, raises a plain HttpError for most statuses and a
ValueError for some, which would end in a traceback, or pass for a sign of damaged content.
"""

from __future__ import annotations

import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from megattn.common.errors import InputError

MOST_CHARACTERS = 1 << 28  # in a line, a cell or a record, each of which is held in memory
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


def open_store(url: str) -> tuple[AbstractFileSystem, str]:
    """Returns the file system of a path or a URL, and the path within it."""
    fs, path = _guarded(fsspec.url_to_fs, (ValueError, ImportError))(url)  # Those two are faults of the URL.
    return fs if isinstance(fs, LocalFileSystem) else _Remote(fs), path


class _Remote:
    """Stands for a remote file system, or for one of its open files."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __reduce__(self) -> tuple[Any, ...]:
        return _Remote, (self._inner,)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        if name == "open":
            return lambda *args, **kwargs: _Remote(_guarded(member)(*args, **kwargs))
        return _guarded(member) if callable(member) else member

    def __enter__(self) -> _Remote:
        _guarded(self._inner.__enter__)()
        return self

    def __exit__(self, *error: object) -> None:
        _guarded(self._inner.__exit__)(*error)  # An upload ends here.


def _guarded(function: Callable[..., Any], passing: tuple[type[Exception], ...] = ()) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if isinstance(error, (OSError, MemoryError, *passing)):
                raise
            raise OSError(f"{type(error).__name__}: {error}") from error

    return call


def read_lines(path: Path) -> Iterator[str]:
    """Yields the file's lines, with every line ending converted to \\n."""
    with path.open("rb") as raw:
        yield from decoded(raw, path)


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def too_long(what: str) -> str:
    return f"{what} has more than {MOST_CHARACTERS:,} characters; cut it into parts, or save it as a plain .txt file"


def decoded(raw: io.BufferedReader, name: object, newline: str | None = None, limit: int = -1) -> Iterator[str]:
    """Yields the lines of an open file, in pieces of at most `limit` characters. `newline` is that of `open`."""
    encoding, number = json.detect_encoding(raw.peek(4)[:4]), 1
    file = io.TextIOWrapper(raw, encoding, "surrogateescape", newline)
    try:
        while line := file.readline(limit if limit > 0 else MOST_CHARACTERS + 1):
            if len(line) > MOST_CHARACTERS:
                raise InputError(f"{name}, line {number}: {too_long('it')}")
            if ("\0" in line or not line.isascii()) and (found := _NOT_TEXT.search(line)):
                fix = "remove its NUL characters" if found[0] == "\0" else "save the file as UTF-8"
                raise InputError(f"{name}, line {number}: not {encoding} text; {fix}")
            yield line
            number += line.endswith(("\n", "\r"))
    except UnicodeError:
        raise InputError(f"{name}, after line {number - 1}: not {encoding} text; save the file as UTF-8") from None
    finally:
        if not raw.closed:
            file.detach()  # Otherwise the wrapper would close the caller's file.
