"""The Mask interface and its algebra.

A mask answers two questions. `allows` says which pairs may attend, using only operators, so one definition serves
numpy, torch and the kernel. `bounds` says whether some or all pairs of a rectangle may, so that tiles can be sorted
without looking at their pairs.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np

from megattn.formulas.graph import NUMPY, Array, Captured, Formula, Library, Node
from megattn.formulas.intervals import Interval

MAX_LENGTH = 1 << 24  # tokens in a sequence; a score_mod's float32 holds each position exactly


@dataclass(frozen=True)
class Pairs:
    """Query-key pairs, as integer arrays that broadcast against each other. Indices are global, not a shard's."""

    batch: Array
    head: Array
    query: Array
    key: Array
    offset: int  # key length - query length
    asarray: Callable[[np.ndarray], Array] = np.asarray
    library: Library = NUMPY
    captured: Callable[[int], Array] = ().__getitem__  # the values of a call's captured input at these pairs
    score: Array = None

    @property
    def position(self) -> Array:
        """Where each query sits among the keys."""
        return self.query + self.offset if self.offset else self.query

    def read(self, node: Node) -> Array:
        """The value of a formula's input."""
        return self.captured(node.value) if node.op == "captured" else getattr(self, node.op)

    def lookup(self, owner: Mask, table: np.ndarray, row: Array, block_size: int) -> Array:
        """`table[row, key // block_size]`, for the table that `owner` holds."""
        return self.asarray(table)[row, (self.key // block_size).clip(0, table.shape[1] - 1)]


class Rectangles(NamedTuple):
    """Rectangles of pairs: arrays of their first and last query and key indices, which broadcast together."""

    head: int | None  # None stands for every head, and likewise for the batch row
    first_query: Array
    last_query: Array
    first_key: Array
    last_key: Array
    offset: int
    batch: Array = None
    library: Library = NUMPY
    captured: Callable[[int], Interval | None] = lambda _: None  # the range of a captured input in each, if known

    @property
    def positions(self) -> tuple[Array, Array]:
        return self.first_query + self.offset, self.last_query + self.offset


class Bounds(NamedTuple):
    """Per rectangle. Either may err on the safe side: `some` towards True, `all` towards False."""

    some: Array
    all: Array

    @classmethod
    def of_any(cls, each: Iterable[Bounds]) -> Bounds:
        """Bounds that hold for whichever of several masks applies."""
        some, every = zip(*each, strict=True)
        return cls(reduce(operator.or_, some), reduce(operator.and_, every))


class Mask(ABC):
    """Which keys each query may see. Build one with the functions of `megattn.masks`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("allows", "bounds"):  # a subclass written for 6d2b7b5 has them with a leading underscore
            if f"_{name}" in vars(cls) and name not in vars(cls):
                setattr(cls, name, vars(cls)[f"_{name}"])

    @abstractmethod
    def allows(self, pairs: Pairs) -> Array: ...

    @abstractmethod
    def bounds(self, area: Rectangles) -> Bounds: ...

    def _children(self) -> tuple[Mask, ...]:
        return ()

    def _check(self, heads: int, q_len: int, k_len: int, batch: int = 0) -> None:
        """Raises if this mask does not fit the call. A size of 0 is not yet known."""
        for child in self._children():
            child._check(heads, q_len, k_len, batch)

    def _has_mods(self) -> bool:
        return any(child._has_mods() for child in self._children())

    def _bound(self, trace: Callable[[Any], tuple[Formula, bool]]) -> Mask:
        """This mask with each mask_mod in it traced."""
        children = self._children()
        return type(self)(*(child._bound(trace) for child in children)) if children else self

    def _varies_by_head(self) -> bool:
        return any(child._varies_by_head() for child in self._children())

    def _walk(self) -> Iterator[Mask]:
        yield self
        for child in self._children():
            yield from child._walk()

    def to_dense(self, q_len: int, k_len: int | None = None, *, head: int = 0, row: int = 0) -> np.ndarray:
        """A boolean [q_len, k_len] array, True where the query may see the key. For looking at small masks."""
        k_len = q_len if k_len is None else k_len
        return self._on_host(row, head, q_len, k_len).allows(np.arange(q_len), np.arange(k_len))

    def _on_host(self, row: int, head: int, q_len: int, k_len: int) -> OnHost:
        if not self._has_mods():
            return OnHost(self, [], row, head, q_len, k_len)
        from megattn.formulas.tracing.binding import on_host  # it loads torch

        return OnHost(*on_host(self._bound, row, head, q_len, k_len), row, head, q_len, k_len)

    def __and__(self, other: Mask) -> Mask:
        return Both(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return Either(self, other) if isinstance(other, Mask) else NotImplemented

    def __invert__(self) -> Mask:
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value: combine masks with &, | and ~, not with `and`, `or` and `not`")


class OnHost(NamedTuple):
    """One batch row and head of a mask, traced."""

    mask: Mask
    captured: list[tuple[np.ndarray, Captured]]
    row: int
    head: int
    q_len: int
    k_len: int

    def allows(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        parts = [kind.at(x, queries, keys, self.k_len)[0, 0] for x, kind in self.captured]
        row, head, query, key = (np.asarray(x, np.int32) for x in (self.row, self.head, queries[:, None], keys))
        pairs = Pairs(row, head, query, key, self.k_len - self.q_len, captured=parts.__getitem__)
        with np.errstate(all="ignore"):
            return np.broadcast_to(self.mask.allows(pairs), (len(queries), len(keys))).copy()


@dataclass(frozen=True, repr=False)
class _Pair(Mask):
    left: Mask
    right: Mask

    @abstractmethod
    def _join(self, left: Array, right: Array) -> Array: ...

    def allows(self, pairs: Pairs) -> Array:
        return self._join(self.left.allows(pairs), self.right.allows(pairs))

    def bounds(self, area: Rectangles) -> Bounds:
        return Bounds(*map(self._join, self.left.bounds(area), self.right.bounds(area)))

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

    def allows(self, pairs: Pairs) -> Array:
        return ~self.inner.allows(pairs)

    def bounds(self, area: Rectangles) -> Bounds:
        inner = self.inner.bounds(area)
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
