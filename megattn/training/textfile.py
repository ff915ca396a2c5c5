"""Reads text files in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


def read_lines(path: Path) -> Iterator[str]:
    """Yields the file's lines, with every line ending converted to \\n."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):
                if found := _NOT_TEXT.search(line):
                    fix = "remove its NUL characters" if found[0] == "\0" else "save the file as UTF-8"
                    raise InputError(f"{path}, line {number}: not {encoding} text; {fix}")
                yield line
        except UnicodeError:
            raise InputError(f"{path}, after line {number}: not {encoding} text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(read_lines(path))
