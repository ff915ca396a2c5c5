"""Writes and opens a file of the token cache.

The file holds the tokens, then each document's number of tokens and each conversation's number of answer tokens as
int64, then a JSON footer, and last the footer's length as uint32. All numbers are little-endian.
"""

from __future__ import annotations

import array
import json
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from megattn.training.data.encoding import Encoded

CACHE_VERSION = 1  # of the layout. The version of the reading is part of an entry's name.
_LENGTH = struct.Struct("<I")


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    sizes: np.ndarray
    answers: np.ndarray
    contents: list[str | None]  # what each of the data files held

    def crc32(self, before: int = 0) -> int:
        """Reads all the tokens, and returns their checksum. It may go on from that of the tokens before them."""
        left = int(self.sizes.sum()) * self.dtype.itemsize
        with self.path.open("rb") as file:
            while block := file.read(min(left, 1 << 20)):
                before, left = zlib.crc32(block, before), left - len(block)
        return before


def write_tokens(file: IO[bytes], batches: Iterable[Encoded], dtype: np.dtype, contents: list[str | None]) -> None:
    """`contents` may be filled while the batches are produced."""
    sizes, answers, checksum = array.array("q"), array.array("q"), 0
    for batch in batches:
        file.write(tokens := batch.tokens.astype(dtype).data)
        checksum = zlib.crc32(tokens, checksum)
        sizes.frombytes(batch.sizes.astype("<i8").tobytes())
        answers.frombytes(batch.answers.astype("<i8").tobytes())
    footer = {
        "version": CACHE_VERSION,
        "dtype": dtype.str,
        "documents": len(sizes),
        "conversations": len(answers),
        "tokens_crc32": checksum,
        "index_crc32": zlib.crc32(answers, zlib.crc32(sizes)),
        "contents": contents,
    }
    text = json.dumps(footer).encode()
    file.writelines([sizes, answers, text, _LENGTH.pack(len(text))])
    file.flush()


def open_tokens(path: Path) -> TokenFile | None:
    """Returns None if the file is absent, cut short or damaged."""
    try:
        with path.open("rb") as file:
            file.seek(-_LENGTH.size, os.SEEK_END)
            (length,) = _LENGTH.unpack(file.read())
            end = file.seek(-_LENGTH.size - length, os.SEEK_END)
            footer = json.loads(file.read(length))
            count, dtype = footer["documents"], np.dtype(footer["dtype"])
            start = file.seek(end - 8 * (count + footer["conversations"]))
            index = np.frombuffer(file.read(end - start), "<i8")
        if footer["version"] != CACHE_VERSION or zlib.crc32(index.data) != footer["index_crc32"]:
            return None
        if index[:count].sum() * dtype.itemsize != start:
            return None
        found = TokenFile(path, dtype, index[:count], index[count:], footer["contents"])
        return found if found.crc32() == footer["tokens_crc32"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
