"""Packs documents and conversations into rows, mixes the rows of several sets, and orders a step's rows by cost."""

from __future__ import annotations

import abc
import bisect
import collections
import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from megattn.data.encoding import BRANCH
from megattn.data.store import TokenStore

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
            _write(Batch(*(x[column : column + count] for x in row)), store, document, skipped, segment)
            column += count
            if column == self.length:
                break


def _write(piece: Batch[np.ndarray], store: TokenStore, document: int, skipped: int, segment: int) -> None:
    source, count = int(store.starts[document]) + skipped, len(piece.targets)
    piece.targets[:] = store.tokens[source : source + count]
    piece.inputs[0] = store.tokens[source - 1 : source][0] if skipped else store.first_input(source)
    piece.inputs[1:] = piece.targets[:-1]
    piece.segment_ids[:] = segment
    piece.position_ids[:] = np.arange(count)


class LoneRows(SetRows):
    """Each row holds one document and then padding. A longer document is cut into several rows."""

    def __init__(self, store: TokenStore, length: int, seed: int) -> None:
        super().__init__(store, length, seed)
        self._firsts = np.r_[0, (-(-store.lengths // length)).cumsum()]  # each document's first row
        self.per_epoch = int(self._firsts[-1])
        self._order = functools.lru_cache(2)(lambda n: np.random.default_rng([seed, n]).permutation(self.per_epoch))

    def _place(self, index: int) -> tuple[int, int]:
        """Returns the row's document, and the number of its tokens that earlier rows hold."""
        row = self._order(index // self.per_epoch)[index % self.per_epoch]
        document = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return document, int(row - self._firsts[document]) * self.length

    def document_lengths(self, index: int) -> np.ndarray:
        return np.array([self.row_targets(index)])

    def row_targets(self, index: int) -> int:
        document, skipped = self._place(index)
        return min(int(self.store.lengths[document]) - skipped, self.length)

    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        _write(Batch(*(x[: self.row_targets(index)] for x in row)), self.store, *self._place(index), 0)


class _PackedEpoch(NamedTuple):
    documents: np.ndarray  # the document in each slot
    rows: np.ndarray  # the order in which the rows are served


class WholeRows(SetRows):
    """An endless sequence of rows. Each epoch has every conversation exactly once.

    The lengths are packed once, into slots. Each epoch then deals the conversations out anew among the slots of their
    length, and shuffles the rows. So all epochs have the same number of rows, and any row can be built by itself.
    """

    least_slot = 1

    def __init__(self, store: TokenStore, length: int, seed: int, packs: bool = True) -> None:
        super().__init__(store, length, seed)
        slots = np.sort(store.lengths)[::-1].clip(min(self.least_slot, length))  # numbered from the longest down
        rows = _best_fit(slots, length) if packs else np.arange(len(slots))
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

    def _shuffle(self, number: int) -> _PackedEpoch:
        random = np.random.default_rng([self.seed, number])
        shuffled = random.permutation(len(self.store.lengths))
        documents = shuffled[np.argsort(-self.store.lengths[shuffled], kind="stable")]
        return _PackedEpoch(documents, random.permutation(self.per_epoch))


class PreferenceRows(WholeRows):
    """A row's pair n has the segments 3n, 3n + 1 and 3n + 2: what is shared, the chosen rest, and the rejected one."""

    least_slot = 32  # This bounds the number of segments in a row.

    @classmethod
    def parents(cls, length: int) -> np.ndarray:
        """Returns the `segment_parents` of every row, [1, segments]."""
        segments = np.arange(3 * max(length // cls.least_slot, 1), dtype=np.int32)
        return np.where(segments % 3, segments - segments % 3, -1)[None]

    def row_targets(self, index: int) -> int:
        """The loss is a mean over pairs."""
        return len(self._documents(index))

    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        super().fill(row, index)
        forks = np.flatnonzero(row.inputs & BRANCH)
        row.inputs[forks] -= BRANCH
        pairs = row.segment_ids.copy()
        row.segment_ids[pairs >= 0] *= 3
        for pair, (chosen, rejected) in enumerate(forks.reshape(-1, 2)):
            stop = rejected + np.count_nonzero(pairs[rejected:] == pair)
            row.segment_ids[chosen:rejected] += 1
            row.segment_ids[rejected:stop] += 2
            row.position_ids[rejected:stop] -= rejected - chosen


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


class MixedRows(Rows):
    """Each row comes from one set, and each set goes through its own epochs.

    The turns are not drawn by chance. The first set takes its share of the rows at even intervals, the second its share
    of those that are left, and so on. So any stretch of rows has the right shares to within a few rows.
    """

    def __init__(self, sets: Mapping[str, SetRows], weights: Mapping[str, float]) -> None:
        self.sets = dict(sets)
        self.length, self.filler = next((rows.length, rows.filler) for rows in sets.values())
        # Padding does not count, so a set with emptier rows gets more of them. Fractions make all hosts agree.
        rates = [Fraction(weights[name]) * rows.per_epoch / rows.store.size for name, rows in sets.items()]
        self._shares = [(rate / sum(rates[number:])).as_integer_ratio() for number, rate in enumerate(rates)]

    def locate(self, index: int) -> tuple[str, int]:
        """Returns the name of the set that a row comes from, and the row's index in that set."""
        for name, (part, whole) in zip(self.sets, self._shares, strict=True):
            before, after = ((2 * count * part + whole) // (2 * whole) for count in (index, index + 1))
            if after > before:
                return name, before
            index -= before
        raise AssertionError("the last set takes all the rows that are left")

    def document_lengths(self, index: int) -> np.ndarray:
        name, index = self.locate(index)
        return self.sets[name].document_lengths(index)

    def row_targets(self, index: int) -> int:
        name, index = self.locate(index)
        return self.sets[name].row_targets(index)

    def fill(self, row: Batch[np.ndarray], index: int) -> None:
        name, index = self.locate(index)
        self.sets[name].fill(row, index)


def attention_cost(lengths: np.ndarray, reaches: Sequence[float]) -> float:
    """Returns the pairs in a row of these documents, summed over causal layers that look back `reaches` keys."""
    seen = np.minimum(lengths, np.array(reaches)[:, None] + 1.0)  # by each document's last token, in each layer
    return float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())


def balanced_order(costs: Sequence[float], parts: int, shards: int) -> np.ndarray:
    """Returns the rows' numbers as [parts, rows in a part]. Each shard takes an equal, consecutive share of a part.

    Rows of like cost go into one part. There they are dealt out back and forth, so that the shard with the dearest row
    of one round gets the cheapest of the next.
    """
    rounds = np.argsort(-np.asarray(costs), kind="stable").reshape(parts, -1, shards)
    rounds[:, 1::2] = rounds[:, 1::2, ::-1].copy()
    return rounds.transpose(0, 2, 1).reshape(parts, -1)
