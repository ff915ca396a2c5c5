"""The Mask interface and its algebra.

A mask answers two questions. `_allows` says which pairs may attend, using only operators, so one definition serves
numpy, torch and the kernel. `_bounds` says whether some or all pairs of a rectangle may, so that tiles can be sorted
without looking at their pairs.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

Array = Any  # of numpy, torch or JAX
MAX_LENGTH = 1 << 29  # positions, and their sums with a mask's sizes, stay within int32


@dataclass(frozen=True)
class Pairs:
    """Query-key pairs, as integer arrays that broadcast against each other. Indices are global, not a shard's."""

    batch: Array
    head: Array
    query: Array
    key: Array
    offset: int  # key length - query length
    asarray: Callable[[np.ndarray], Array] = np.asarray

    @property
    def position(self) -> Array:
        """Where each query sits among the keys."""
        return self.query + self.offset if self.offset else self.query

    def lookup(self, owner: Mask, table: np.ndarray, row: Array, block_size: int) -> Array:
        """`table[row, key // block_size]`, for the table that `owner` holds."""
        return self.asarray(table)[row, (self.key // block_size).clip(0, table.shape[1] - 1)]


class Rectangles(NamedTuple):
    """Rectangles of pairs for one head: arrays of their first and last query and key indices."""

    head: int
    first_query: np.ndarray
    last_query: np.ndarray
    first_key: np.ndarray
    last_key: np.ndarray
    offset: int

    @property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        return self.first_query + self.offset, self.last_query + self.offset


class Bounds(NamedTuple):
    """Per rectangle. Either may err on the safe side: `some` towards True, `all` towards False."""

    some: np.ndarray
    all: np.ndarray


class Mask(ABC):
    """Which keys each query may see. Build one with the functions of `megattn.masks`."""

    @abstractmethod
    def _allows(self, pairs: Pairs) -> Array: ...

    @abstractmethod
    def _bounds(self, area: Rectangles) -> Bounds: ...

    def _children(self) -> tuple[Mask, ...]:
        return ()

    def _check(self, heads: int, q_len: int, k_len: int) -> None:
        """Raises if this mask does not fit the call."""
        for child in self._children():
            child._check(heads, q_len, k_len)

    def _varies_by_head(self) -> bool:
        return any(child._varies_by_head() for child in self._children())

    def _walk(self) -> Iterator[Mask]:
        yield self
        for child in self._children():
            yield from child._walk()

    def to_dense(self, q_len: int, k_len: int | None = None, *, head: int = 0) -> np.ndarray:
        """A boolean [q_len, k_len] array, True where the query may see the key. For looking at small masks."""
        k_len = q_len if k_len is None else k_len
        pairs = Pairs(np.array(0), np.array(head), np.arange(q_len)[:, None], np.arange(k_len), k_len - q_len)
        return np.broadcast_to(self._allows(pairs), (q_len, k_len)).copy()

    def __and__(self, other: Mask) -> Mask:
        return Both(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return Either(self, other) if isinstance(other, Mask) else NotImplemented

    def __invert__(self) -> Mask:
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value: combine masks with &, | and ~, not with `and`, `or` and `not`")


@dataclass(frozen=True, repr=False)
class _Pair(Mask):
    left: Mask
    right: Mask

    @abstractmethod
    def _join(self, left: Array, right: Array) -> Array: ...

    def _allows(self, pairs: Pairs) -> Array:
        return self._join(self.left._allows(pairs), self.right._allows(pairs))

    def _bounds(self, area: Rectangles) -> Bounds:
        return Bounds(*map(self._join, self.left._bounds(area), self.right._bounds(area)))

    def _children(self) -> tuple[Mask, ...]:
        return self.left, self.right


class Both(_Pair):
    def _join(self, left: Array, right: Array) -> Array:
        return left & right

    def __repr__(self) -> str:
        return f"({self.left} & {self.right})"


class Either(_Pair):
    def _join(self, left: Array, right: Array) -> Array:
        return left | right

    def __repr__(self) -> str:
        return f"({self.left} | {self.right})"


@dataclass(frozen=True, repr=False)
class Not(Mask):
    inner: Mask

    def _allows(self, pairs: Pairs) -> Array:
        return ~self.inner._allows(pairs)

    def _bounds(self, area: Rectangles) -> Bounds:
        inner = self.inner._bounds(area)
        return Bounds(~inner.all, ~inner.some)

    def _children(self) -> tuple[Mask, ...]:
        return (self.inner,)

    def __repr__(self) -> str:
        return f"~{self.inner}"


def whole_number(name: str, value: Any, least: int, hint: str = "") -> int:
    """`value` as an int. One beyond any sequence's length is cut to a size that means the same and fits int32."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {number}{hint}")
    return min(number, MAX_LENGTH)
