"""Reads text files in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError

MOST_CHARACTERS = 1 << 28  # in a line, a cell or a record, each of which is held in memory
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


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
