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

_CHARACTERS_AT_ONCE = 1 << 20


class Tokens(Protocol):
    def __getitem__(self, span: slice, /) -> np.ndarray:
        """Returns the tokens in `span`, which must lie within one document."""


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
        """Splits off `fraction` of the tokens for validation, and returns (training, validation).

        At most one document is cut in two. The split does not depend on the run's seed.
        """
        order = np.random.default_rng(0).permutation(len(self.starts))
        starts, lengths = self.starts[order], self.lengths[order]
        wanted = max(int(self.size * fraction), 1) if fraction else 0
        kept = (self.size - wanted - (lengths.cumsum() - lengths)).clip(0, lengths)
        return self._spans(starts, kept), self._spans(starts + kept, lengths - kept)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> TokenStore:
        return TokenStore(self.tokens, starts[lengths > 0], lengths[lengths > 0], self.separator)


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> TokenStore:
    """Tokenizes the documents into a temporary file, and returns a store that memory-maps the file."""
    dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.int32
    sizes = array.array("q")
    with tempfile.TemporaryFile() as file:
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
