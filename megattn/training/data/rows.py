"""Packs documents into rows of a fixed length.

Each row is a pure function of the seed and the row's index, and building a row reads only that row's tokens.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from megattn.training.data.store import TokenStore

NO_TARGET = -100
Array = TypeVar("Array")


class Batch(NamedTuple, Generic[Array]):
    """A batch as four int32 arrays of shape [rows, length]. Padding has segment id -1 and the target NO_TARGET."""

    inputs: Array
    targets: Array
    segment_ids: Array
    position_ids: Array


class _Epoch(NamedTuple):
    documents: np.ndarray  # the document indices, in the order in which they are concatenated into a stream
    ends: np.ndarray  # the position in that stream at which each document ends
    rows: np.ndarray  # the order in which the stream's rows are served


class Rows(abc.ABC):
    """An endless sequence of rows of `length` tokens. `filler` is the input of padding."""

    length: int
    filler: int

    def batch(self, first: int, count: int, *, held: np.ndarray | None = None) -> Batch[np.ndarray]:
        """Returns `count` rows, starting at row `first`. Rows for which `held` is false are left as padding, unread."""
        return self.gather(range(first, first + count), held)

    def gather(self, indices: Sequence[int], held: np.ndarray | None = None) -> Batch[np.ndarray]:
        """Like `batch`, for rows in any order."""
        count, fills = len(indices), (self.filler, NO_TARGET, -1, 0)
        batch = Batch(*(np.full((count, self.length), fill, np.int32) for fill in fills))
        for row in range(count) if held is None else np.flatnonzero(held).tolist():
            self.fill(Batch(*(field[row] for field in batch)), indices[row])
        return batch

    def count_targets(self, first: int, count: int) -> int:
        """Returns the number of target tokens in `batch(first, count)`, without reading the batch."""
        return sum(map(self.row_targets, range(first, first + count)))

    @abc.abstractmethod
    def document_lengths(self, index: int) -> np.ndarray:
        """Returns the lengths of the pieces of documents in a row, without reading the row."""

    @abc.abstractmethod
    def row_targets(self, index: int) -> int:
        """Returns the number of a row's tokens that have a loss, without reading the row."""

    @abc.abstractmethod
    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        """Writes the row at `index` into `row`, which holds padding."""


class SetRows(Rows):
    """The rows of one data set, which repeat its documents in epochs of `per_epoch` rows."""

    per_epoch: int

    def __init__(self, store: TokenStore, length: int, seed: int) -> None:
        self.store, self.length, self.seed, self.filler = store, length, seed, store.separator


class PackedRows(SetRows):
    """Rows that are cut from a stream of documents. Each epoch is shuffled anew, and has every target exactly once."""

    def __init__(self, store: TokenStore, length: int, seed: int) -> None:
        super().__init__(store, length, seed)
        self.per_epoch = -(-store.size // length)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def document_lengths(self, index: int) -> np.ndarray:
        ends, start = self._epoch(index // self.per_epoch).ends, self._start(index)
        stop = min(start + self.length, self.store.size)
        inside = ends[np.searchsorted(ends, start, side="right") : np.searchsorted(ends, stop)]
        return np.diff([start, *inside, stop])

    def row_targets(self, index: int) -> int:
        return min(self.length, self.store.size - self._start(index))

    def _start(self, index: int) -> int:
        """Returns the position at which a row starts in its epoch's stream of documents."""
        return int(self._epoch(index // self.per_epoch).rows[index % self.per_epoch]) * self.length

    def _shuffle(self, number: int) -> _Epoch:
        random = np.random.default_rng([self.seed, number])
        documents = random.permutation(len(self.store.starts))
        return _Epoch(documents, self.store.lengths[documents].cumsum(), random.permutation(self.per_epoch))

    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        """Fills `row` with the tokens of the row at `index`.

        The input for each target is the previous token of the same document, or `first_input` at a document's start.
        So no prediction crosses a document boundary.
        """
        store, epoch = self.store, self._epoch(index // self.per_epoch)
        row_start = self._start(index)
        first = int(np.searchsorted(epoch.ends, row_start, side="right"))
        column = 0
        for segment, (document, end) in enumerate(zip(epoch.documents[first:], epoch.ends[first:], strict=True)):
            left = int(end) - row_start - column
            skipped, count = int(store.lengths[document]) - left, min(left, self.length - column)
            source, piece = int(store.starts[document]) + skipped, slice(column, column + count)
            row.targets[piece] = store.tokens[source : source + count]
            row.inputs[column] = store.tokens[source - 1 : source][0] if skipped else store.first_input(source)
            row.inputs[piece][1:] = row.targets[piece][:-1]
            row.segment_ids[piece] = segment
            row.position_ids[piece] = np.arange(count)
            column += count
            if column == self.length:
                break
