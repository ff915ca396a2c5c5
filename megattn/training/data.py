"""Documents packed into rows. Any row is a pure function of the seed and its index, and reads only its own tokens."""

from __future__ import annotations

import array
import functools
import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from megattn._errors import InputError
from megattn.training.tokenizer import Tokenizer

NO_TARGET = -100
_DOCUMENTS_AT_ONCE = 256
Array = TypeVar("Array")


class Batch(NamedTuple, Generic[Array]):
    """int32 arrays [rows, length]. Padding has segment id -1 and the target NO_TARGET."""

    inputs: Array
    targets: Array
    segment_ids: Array
    position_ids: Array


@dataclass(frozen=True)
class TokenStore:
    """Documents as spans of one flat array, which may be memory-mapped."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    separator: int

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    def split(self, fraction: float) -> tuple[TokenStore, TokenStore]:
        """The rest, and `fraction` of the tokens. At most one document is cut, and no seed changes the choice."""
        order = np.random.default_rng(0).permutation(len(self.starts))
        starts, lengths = self.starts[order], self.lengths[order]
        wanted = max(int(self.size * fraction), 1) if fraction else 0
        kept = (self.size - wanted - (lengths.cumsum() - lengths)).clip(0, lengths)
        return self._spans(starts, kept), self._spans(starts + kept, lengths - kept)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> TokenStore:
        return TokenStore(self.tokens, starts[lengths > 0], lengths[lengths > 0], self.separator)


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> TokenStore:
    """Streams the tokens into a temporary file, and maps it."""
    dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.int32
    documents, sizes = iter(documents), array.array("q")
    with tempfile.TemporaryFile() as file:
        while texts := list(itertools.islice(documents, _DOCUMENTS_AT_ONCE)):
            for tokens in tokenizer.encode(texts):
                file.write(np.concatenate([tokens.astype(dtype), np.array([tokenizer.separator], dtype)]).data)
                sizes.append(len(tokens) + 1)
        if not sizes:
            raise InputError("the corpus is empty: set data.path to files that hold some text")
        file.flush()
        lengths = np.array(sizes)
        return TokenStore(np.memmap(file, dtype, "r"), lengths.cumsum() - lengths, lengths, tokenizer.separator)


class _Epoch(NamedTuple):
    documents: np.ndarray  # in the order in which they are laid end to end
    ends: np.ndarray  # of each, along that stream
    rows: np.ndarray  # the order in which the stream's rows are served


class PackedRows:
    """An endless sequence of rows. Each epoch shuffles anew, and holds every token as a target exactly once."""

    def __init__(self, store: TokenStore, length: int, seed: int) -> None:
        self.store, self.length, self.seed = store, length, seed
        self.per_epoch = -(-store.size // length)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def batch(self, first: int, count: int, *, stop: int | None = None) -> Batch[np.ndarray]:
        """Rows `first` to `first + count`. Those from `stop` on are padding."""
        fills = (self.store.separator, NO_TARGET, -1, 0)
        batch = Batch(*(np.full((count, self.length), fill, np.int32) for fill in fills))
        for index in range(first, first + count if stop is None else min(first + count, stop)):
            self._fill(Batch(*(field[index - first] for field in batch)), index)
        return batch

    def _shuffle(self, number: int) -> _Epoch:
        random = np.random.default_rng([self.seed, number])
        documents = random.permutation(len(self.store.starts))
        return _Epoch(documents, self.store.lengths[documents].cumsum(), random.permutation(self.per_epoch))

    def _fill(self, row: Batch[np.ndarray], index: int) -> None:
        """Each target's input is the token before it in its own document, so no loss crosses a boundary."""
        store, epoch = self.store, self._epoch(index // self.per_epoch)
        row_start = int(epoch.rows[index % self.per_epoch]) * self.length
        first = int(np.searchsorted(epoch.ends, row_start, side="right"))
        column = 0
        for segment, (document, end) in enumerate(zip(epoch.documents[first:], epoch.ends[first:], strict=True)):
            left = int(end) - row_start - column
            skipped, count = int(store.lengths[document]) - left, min(left, self.length - column)
            source, piece = int(store.starts[document]) + skipped, slice(column, column + count)
            row.targets[piece] = store.tokens[source : source + count]
            row.inputs[column] = store.tokens[source - 1] if skipped else store.separator
            row.inputs[piece][1:] = row.targets[piece][:-1]
            row.segment_ids[piece] = segment
            row.position_ids[piece] = np.arange(count)
            column += count
            if column == self.length:
                break
