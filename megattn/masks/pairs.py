"""The arguments and results of a mask's two methods: pairs of tokens, rectangles of pairs, and bounds on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from megattn.formulas.graph import NUMPY, Array, Library, Node
from megattn.formulas.intervals import Interval


@dataclass(frozen=True)
class Pairs:
    """Query-key pairs, as integer arrays of numpy, torch or JAX that broadcast against each other.

    The indices count from the start of the whole call, even when a device holds only a shard of it. A mask reads
    `batch`, `head`, `query`, `key` and `position`. The other members serve megattn's own masks and formulas.
    """

    batch: Array
    head: Array
    query: Array
    key: Array
    offset: int  # the number of keys less the number of queries
    asarray: Callable[[np.ndarray], Array] = np.asarray
    library: Library = NUMPY
    captured: Callable[[int], Array] = ().__getitem__  # gives the values of the call's nth captured input here
    score: Array = None
    selected: Any = None  # takes one of the call's selections, and gives whether it covers these pairs

    @property
    def position(self) -> Array:
        """Where each query sits among the keys. The last query sits at the last key."""
        return self.query + self.offset if self.offset else self.query

    def read(self, node: Node) -> Array:
        """Returns the value of one input of a formula."""
        return self.captured(node.value) if node.op == "captured" else getattr(self, node.op)

    def lookup(self, mask: object, table: np.ndarray, row: Array, key: Array, block_size: int) -> Array:
        """Returns `table[row, key // block_size]`, where `table` is the block layout of `mask`."""
        return self.asarray(table)[row, (key // block_size).clip(0, table.shape[1] - 1)]


class Rectangles(NamedTuple):
    """Rectangles of pairs, given by arrays of their first and last query and key. The arrays broadcast together."""

    head: int | None  # None asks for bounds that hold for every head
    first_query: Array
    last_query: Array
    first_key: Array
    last_key: Array
    offset: int
    batch: Array = None  # None asks for bounds that hold for every batch row
    library: Library = NUMPY
    captured: Callable[[int], Interval | None] = lambda _: None  # gives the range of a captured input, if it is known

    @property
    def positions(self) -> tuple[Array, Array]:
        """Where the first and the last query of each rectangle sit among the keys."""
        return self.first_query + self.offset, self.last_query + self.offset


class Bounds(NamedTuple):
    """For each rectangle, whether a mask allows some of its pairs, and whether it allows all of them.

    Either answer may err on the safe side, which is True for `some` and False for `all`.
    """

    some: Array
    all: Array


def unknown_bounds(area: Rectangles) -> Bounds:
    """Returns the bounds that hold for any mask. They make a back end evaluate the mask on every tile."""
    nowhere = (area.first_query < 0) & (area.first_key < 0)
    return Bounds(~nowhere, nowhere)


def bounds_of_any(each: Iterable[Bounds]) -> Bounds:
    """Returns bounds that hold for whichever of several masks applies."""
    some, every = zip(*each, strict=True)
    return Bounds(reduce(operator.or_, some), reduce(operator.and_, every))
