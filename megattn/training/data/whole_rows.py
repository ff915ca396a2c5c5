"""Packs conversations into rows without cutting any, and puts the loss on their answers only."""

from __future__ import annotations

import bisect
import collections
import functools
from typing import NamedTuple

import numpy as np

from megattn.training.data.rows import NO_TARGET, Batch, SetRows
from megattn.training.data.store import TokenStore


class _Epoch(NamedTuple):
    documents: np.ndarray  # the document in each slot
    rows: np.ndarray  # the order in which the rows are served


class WholeRows(SetRows):
    """An endless sequence of rows. Each epoch has every conversation exactly once.

    The lengths are packed once, into slots. Each epoch then deals the conversations out anew among the slots of their
    length, and shuffles the rows. So all epochs have the same number of rows, and any row can be built by itself.
    """

    def __init__(self, store: TokenStore, length: int, seed: int) -> None:
        super().__init__(store, length, seed)
        rows = _best_fit(np.sort(store.lengths)[::-1], length)  # The slots are numbered from the longest down.
        self._slots, self._edges = np.argsort(rows, kind="stable"), np.r_[0, np.bincount(rows).cumsum()]
        self.per_epoch = len(self._edges) - 1
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def document_lengths(self, index: int) -> np.ndarray:
        return self.store.lengths[self._documents(index)]

    def row_targets(self, index: int) -> int:
        assert self.store.answers is not None
        return int(self.store.answers[self._documents(index)].sum())

    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        column = 0
        for segment, document in enumerate(self._documents(index)):
            start, count = int(self.store.starts[document]), int(self.store.lengths[document])
            tokens, piece = self.store.tokens[start - 1 : start + count], slice(column, column + count)
            row.inputs[piece] = np.maximum(tokens, ~tokens)[:-1]
            row.targets[piece] = np.where(tokens < 0, NO_TARGET, tokens)[1:]
            row.segment_ids[piece] = segment
            row.position_ids[piece] = np.arange(count)
            column += count

    def _documents(self, index: int) -> np.ndarray:
        epoch = self._epoch(index // self.per_epoch)
        row = epoch.rows[index % self.per_epoch]
        return epoch.documents[self._slots[self._edges[row] : self._edges[row + 1]]]

    def _shuffle(self, number: int) -> _Epoch:
        random = np.random.default_rng([self.seed, number])
        shuffled = random.permutation(len(self.store.lengths))
        documents = shuffled[np.argsort(-self.store.lengths[shuffled], kind="stable")]
        return _Epoch(documents, random.permutation(self.per_epoch))


def _best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Puts each length in turn into the fullest row that has room for it, and returns the row of each."""
    rows, count = np.empty(len(lengths), np.int64), 0
    spaces: list[int] = []  # the distinct amounts of room that rows have, in ascending order
    having = collections.defaultdict[int, list[int]](list)
    for slot, length in enumerate(lengths.tolist()):
        if (place := bisect.bisect_left(spaces, length)) == len(spaces):
            row, space, count = count, capacity, count + 1
        else:
            row = having[space := spaces[place]].pop()
            if not having[space]:
                del spaces[place]
        rows[slot], space = row, space - length
        if not having[space]:
            bisect.insort(spaces, space)
        having[space].append(row)
    return rows
