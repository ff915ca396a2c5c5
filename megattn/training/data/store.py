"""Stores a corpus as tokens on disk, together with the span of each document."""

from __future__ import annotations

import array
import functools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from megattn.common.errors import InputError
from megattn.training.data.tokenizer import Tokenizer
from megattn.training.writing import writing

_CHARACTERS_AT_ONCE = 1 << 20


class Tokens(Protocol):
    def __getitem__(self, span: slice, /) -> np.ndarray:
        """Returns the tokens in `span`, which must lie within one document."""

    def take(self, positions: np.ndarray, /) -> np.ndarray:
        """Returns the tokens at `positions`, which must be in ascending order."""


@dataclass(frozen=True)
class TokenStore:
    """A set of documents, each of which is a span of one flat token array. The array may be memory-mapped."""

    tokens: Tokens
    starts: np.ndarray
    lengths: np.ndarray
    separator: int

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
        return TokenStore(self.tokens, self.starts[documents], self.lengths[documents], self.separator)

    def heads(self, counts: np.ndarray) -> TokenStore:
        """Returns the first `counts[i]` tokens of each document i. A document with a count of 0 is dropped."""
        return self._spans(self.starts, counts)

    def tails(self, counts: np.ndarray) -> TokenStore:
        """Returns the last `counts[i]` tokens of each document i. A document with a count of 0 is dropped."""
        return self._spans(self.starts + self.lengths - counts, counts)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> TokenStore:
        return TokenStore(self.tokens, starts[lengths > 0], lengths[lengths > 0], self.separator)


def leading(lengths: np.ndarray, size: int) -> np.ndarray:
    """Returns how many of each document's tokens are among the first `size` tokens of all documents."""
    return (size - (lengths.cumsum() - lengths)).clip(0, lengths)


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> TokenStore:
    """Tokenizes the documents into a temporary file, and returns a store that memory-maps the file."""
    dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.int32
    sizes = array.array("q")
    with writing(f"the file of tokens in {tempfile.gettempdir()}", "$TMPDIR"), tempfile.TemporaryFile() as file:
        for texts in _batches(documents):
            for tokens in tokenizer.encode(texts):
                file.write(np.concatenate([tokens.astype(dtype), np.array([tokenizer.separator], dtype)]).data)
                sizes.append(len(tokens) + 1)
        if not sizes:
            raise InputError("the corpus is empty: set data.path to files that hold some text")
        file.flush()
        lengths = np.array(sizes)
        return TokenStore(np.memmap(file, dtype, "r"), lengths.cumsum() - lengths, lengths, tokenizer.separator)


def _batches(documents: Iterable[str]) -> Iterator[list[str]]:
    """Groups the documents into batches, because a tokenizer is faster on many texts at once.

    A batch is limited by its characters and not by its number of texts, since one text may be a whole book.
    """
    texts, size = [], 0
    for text in documents:
        texts.append(text)
        size += len(text)
        if size >= _CHARACTERS_AT_ONCE:
            yield texts
            texts, size = [], 0
    if texts:
        yield texts
