"""Stores a corpus as tokens on disk, together with the span of each document.

A file of the token cache holds the tokens, then each document's number of tokens and each conversation's number of
answer tokens as int64, then a JSON footer, and last the footer's length as uint32. All numbers are little-endian.
"""

from __future__ import annotations

import array
import bisect
import functools
import itertools
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from megattn.common.errors import InputError, writing
from megattn.data.encoding import Encoded, encode_all
from megattn.data.tokenizer import Tokenizer

_MAPPED_FILES = 128  # each mapped file holds a descriptor, and a process may be limited to as few as 256
CACHE_VERSION = 1  # of the layout. The version of the reading is part of an entry's name.
_LENGTH = struct.Struct("<I")


class Tokens(Protocol):
    def __getitem__(self, span: slice, /) -> np.ndarray:
        """Returns the tokens in `span`, which must lie within one document."""

    def take(self, positions: np.ndarray, /) -> np.ndarray:
        """Returns the tokens at `positions`, which must be in ascending order."""


class JoinedTokens:
    """The tokens at the start of several files, indexed as if the files were concatenated.

    Each file is given as its path, its dtype and its number of tokens.
    """

    def __init__(self, files: Sequence[tuple[Path, np.dtype, int]], hold: object = None) -> None:
        self._hold = hold  # It keeps the files in their cache.
        self._files = [(path.absolute(), dtype, count) for path, dtype, count in files]
        self.firsts = [0, *itertools.accumulate(count for _, _, count in files[:-1])]
        self._map = functools.lru_cache(_MAPPED_FILES)(functools.partial(_mapped, self._files))

    def __getitem__(self, span: slice) -> np.ndarray:
        number, start = self.locate(span.start)
        return self._map(number)[start : start + span.stop - span.start].astype(np.int64)

    def take(self, positions: np.ndarray) -> np.ndarray:
        tokens = np.empty(len(positions), np.int64)
        edges = np.searchsorted(positions, [*self.firsts, np.iinfo(np.int64).max])
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop:
                tokens[start:stop] = self._map(number)[positions[start:stop] - self.firsts[number]]
        return tokens

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the number of the file that holds a token, and the token's position in that file."""
        number = bisect.bisect_right(self.firsts, position) - 1
        return number, position - self.firsts[number]


def _mapped(files: list[tuple[Path, np.dtype, int]], number: int) -> np.ndarray:
    path, dtype, count = files[number]
    try:
        return np.asarray(np.memmap(path, dtype, "r", shape=count))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can no longer be read ({error}): run the same command again") from None


@dataclass(frozen=True)
class TokenStore:
    """A set of documents, each of which is a span of one flat token array. The array may be memory-mapped."""

    tokens: Tokens
    starts: np.ndarray
    lengths: np.ndarray
    separator: int
    has_leads: bool = False  # whether the token before each span is its document's first, which is only an input
    opener: int | None = None  # without leads, the input that predicts a first token; None is the separator
    answers: np.ndarray | None = None  # for conversations, the number of tokens with a loss in each
    groups: np.ndarray | None = None  # a number that the sequences of one conversation share, if some have several
    checksum: int | None = None  # of the tokens in all the store's files

    @functools.cached_property
    def size(self) -> int:
        return int(self.lengths.sum())

    def split(self, fraction: float) -> tuple[TokenStore, TokenStore]:
        """Splits off the last `fraction` of the shuffled tokens, whatever they hold, and returns (rest, share).

        At most one document is cut in two. The split does not depend on the run's seed.
        """
        store = self.select(self.split_order())
        kept = leading(store.lengths, self.size - self.share(fraction))
        return store.heads(kept), store.tails(store.lengths - kept)

    def share(self, fraction: float) -> int:
        """Returns how many tokens make up this fraction. Any fraction above 0 gets at least one."""
        return max(int(self.size * fraction), 1) if fraction else 0

    def split_order(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.starts))

    def select(self, documents: np.ndarray) -> TokenStore:
        answers, groups = (None if x is None else x[documents] for x in (self.answers, self.groups))
        starts, lengths = self.starts[documents], self.lengths[documents]
        return replace(self, starts=starts, lengths=lengths, answers=answers, groups=groups)

    def with_leads(self) -> TokenStore:
        """Returns the store in which each document's first token is no longer predicted."""
        return replace(self.tails(self.lengths - 1), has_leads=True)

    def first_input(self, start: int) -> int:
        """Returns the input that predicts the first token of the span at `start`."""
        if self.has_leads:
            return int(self.tokens[start - 1 : start][0])
        return self.separator if self.opener is None else self.opener

    def heads(self, counts: np.ndarray) -> TokenStore:
        """Returns the first `counts[i]` tokens of each document i. A document with a count of 0 is dropped."""
        return self._spans(self.starts, counts)

    def tails(self, counts: np.ndarray) -> TokenStore:
        """Returns the last `counts[i]` tokens of each document i. A document with a count of 0 is dropped."""
        return self._spans(self.starts + self.lengths - counts, counts)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> TokenStore:
        return replace(self, starts=starts, lengths=lengths).select(lengths > 0)


def leading(lengths: np.ndarray, size: int) -> np.ndarray:
    """Returns how many of each document's tokens are among the first `size` tokens of all documents."""
    return (size - (lengths.cumsum() - lengths)).clip(0, lengths)


def dtype_for(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")


def empty_corpus() -> InputError:
    return InputError("the corpus is empty: set data.path to files that hold some text")


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> TokenStore:
    """Tokenizes texts that come from no file, and so have no place in the cache, into a temporary file."""
    dtype, sizes = dtype_for(tokenizer), []
    with writing(f"the file of tokens in {tempfile.gettempdir()}", "$TMPDIR"), tempfile.TemporaryFile() as file:
        for batch in encode_all(documents, tokenizer):
            file.write(batch.tokens.astype(dtype).data)
            sizes.append(batch.sizes)
        if not sizes:
            raise empty_corpus()
        file.flush()
        lengths = np.concatenate(sizes)
        store = TokenStore(np.memmap(file, dtype, "r"), lengths.cumsum() - lengths, lengths, tokenizer.separator)
    return store.with_leads() if tokenizer.add_special_tokens else store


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
