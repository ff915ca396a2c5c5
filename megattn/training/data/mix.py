"""Interleaves the rows of several data sets, so that each gives its weight's share of the tokens."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from megattn.training.data.rows import Batch, Rows, SetRows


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
