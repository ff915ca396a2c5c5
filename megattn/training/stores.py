"""Opens a folder or a bucket, so that every failure to reach it is an OSError.

gcsfs raises a plain HttpError for most statuses and a ValueError for some, and other stores have errors of their own.
Unconverted, they would end in a traceback, or pass for a sign of damaged content.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem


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
