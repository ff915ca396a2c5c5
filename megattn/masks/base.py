"""The Mask interface, and the operators that combine masks."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np

from megattn.formulas.graph import Array, Captured, Formula
from megattn.masks import custom
from megattn.masks.pairs import Bounds, Pairs, Rectangles, unknown_bounds

MAX_LENGTH = 1 << 24  # the most tokens in a sequence. Up to here, a score_mod's float32 holds each position exactly.
_DEEPEST = 330  # Each level takes three of the 1,000 frames that Python allows.
Trace = Callable[[Any], tuple[Formula, bool]]  # gives a mask_mod's formula, and whether that differs among heads


class Mask(ABC):
    """Says which keys each query may see.

    The functions of `megattn.masks` build the usual masks. To write your own, subclass this as a frozen dataclass and
    define `allows`. Define `bounds` too, so that back ends can skip the tiles that your mask hides.
    """

    _is_custom = False  # A user wrote this class, so its fields and its bounds are checked before they are trusted.
    _depth = 0  # how deeply &, | and ~ are nested in this mask

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_custom = not cls.__module__.startswith("megattn.")

    @abstractmethod
    def allows(self, pairs: Pairs) -> Array:
        """Returns True for each pair whose query may see its key.

        Use only Python's operators. The same code then runs on numpy arrays, on torch tensors and inside the kernel.
        """

    def bounds(self, area: Rectangles) -> Bounds:
        """Says of each rectangle whether the mask allows some of its pairs, and whether it allows all of them.

        Back ends skip a tile with no allowed pair, and do not evaluate the mask on a tile where all are allowed.
        """
        return unknown_bounds(area)

    def to_dense(self, q_len: int, k_len: int | None = None, *, head: int = 0, row: int = 0) -> np.ndarray:
        """Returns a boolean [q_len, k_len] array, True where the query may see the key. It is for small masks."""
        k_len = q_len if k_len is None else k_len
        return on_host(self, row, head, q_len, k_len).allows(np.arange(q_len), np.arange(k_len))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_custom:  # A frozen dataclass sets its fields without coming here.
            custom.refuse_state(self)
        super().__setattr__(name, value)

    def __and__(self, other: Mask) -> Mask:
        return _joined(Both, self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return _joined(Either, self, other) if isinstance(other, Mask) else NotImplemented

    def __invert__(self) -> Mask:
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value: combine masks with &, | and ~, not with `and`, `or` and `not`")

    # Other rooms reach the methods below through the functions of `masks.queries`.

    def _children(self) -> tuple[Mask, ...]:
        return ()

    def _checked_bounds(self, area: Rectangles) -> Bounds:
        return custom.checked_bounds(self, area) if self._is_custom else self.bounds(area)

    def _check(self, heads: int, q_len: int, k_len: int, batch: int = 0) -> None:
        if self._is_custom:
            custom.check_is_value(self)
        for child in self._children():
            child._check(heads, q_len, k_len, batch)

    def _has_mods(self) -> bool:
        return any(child._has_mods() for child in self._children())

    def _has_selection(self) -> bool:
        return True in [child._has_selection() for child in self._children()]

    def _traced(self, trace: Trace) -> Mask:
        children = self._children()
        return type(self)(*(child._traced(trace) for child in children)) if children else self

    def _varies_by_head(self) -> bool:
        return custom.reads_head(self) if self._is_custom else any(x._varies_by_head() for x in self._children())

    def _walk(self) -> Iterator[Mask]:
        yield self
        for child in self._children():
            yield from child._walk()


class OnHost(NamedTuple):
    """One batch row and head of a mask, ready to be evaluated with numpy."""

    mask: Mask  # with its mask_mods traced
    captured: list[tuple[np.ndarray, Captured]]
    row: int
    head: int
    q_len: int
    k_len: int
    starts: np.ndarray | None = None  # [Sq, columns], the first keys of the blocks that are selected

    def allows(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        parts = [kind.at(x, queries, keys, self.k_len)[0, 0] for x, kind in self.captured]
        row, head, query, key = (np.asarray(x, np.int32) for x in (self.row, self.head, queries[:, None], keys))

        def selected(chosen: Any) -> np.ndarray:
            assert self.starts is not None
            starts = self.starts[queries][:, chosen.columns].T[..., None]
            return reduce(operator.or_, ((x >= 0) & (x <= keys) & (keys < x + chosen.block_size) for x in starts))

        pairs = Pairs(row, head, query, key, self.k_len - self.q_len, captured=parts.__getitem__, selected=selected)
        with np.errstate(all="ignore"):
            return np.broadcast_to(self.mask.allows(pairs), (len(queries), len(keys))).copy()


def on_host(mask: Mask, row: int, head: int, q_len: int, k_len: int) -> OnHost:
    starts = None
    if resolve := next((x for part in mask._walk() if (x := getattr(part, "_all_on_host", None))), None):
        mask, starts = resolve(mask, row, head, q_len, k_len)  # It has blocks that are selected at run time.
    if not mask._has_mods():
        return OnHost(mask, [], row, head, q_len, k_len, starts)
    from megattn.formulas.tracing.binding import trace_on_host  # it loads torch

    return OnHost(*trace_on_host(mask._traced, row, head, q_len, k_len), row, head, q_len, k_len, starts)


@dataclass(frozen=True, repr=False)
class _Pair(Mask):
    left: Mask
    right: Mask

    def __post_init__(self) -> None:
        _set_depth(self, 1 + max(self.left._depth, self.right._depth))

    @abstractmethod
    def _join(self, left: Array, right: Array) -> Array: ...

    def allows(self, pairs: Pairs) -> Array:
        return self._join(self.left.allows(pairs), self.right.allows(pairs))

    def bounds(self, area: Rectangles) -> Bounds:
        return Bounds(*map(self._join, self.left._checked_bounds(area), self.right._checked_bounds(area)))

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

    def __post_init__(self) -> None:
        _set_depth(self, 1 + self.inner._depth)

    def allows(self, pairs: Pairs) -> Array:
        return ~self.inner.allows(pairs)

    def bounds(self, area: Rectangles) -> Bounds:
        inner = self.inner._checked_bounds(area)
        return Bounds(~inner.all, ~inner.some)

    def _children(self) -> tuple[Mask, ...]:
        return (self.inner,)

    def __repr__(self) -> str:
        return f"~{self.inner}"


def _joined(kind: type[_Pair], left: Mask, right: Mask) -> Mask:
    """Returns `kind(left, right)`, regrouped so that a long chain of one operator stays a shallow tree."""
    if isinstance(left, kind) and max(left.right._depth, right._depth) < left.left._depth:
        return kind(left.left, _joined(kind, left.right, right))
    if isinstance(right, kind) and max(left._depth, right.left._depth) < right.right._depth:
        return kind(_joined(kind, left, right.left), right.right)
    return kind(left, right)


def _set_depth(mask: Mask, depth: int) -> None:
    if depth > _DEEPEST:
        raise ValueError(
            f"&, | and ~ may alternate at most {_DEEPEST} levels deep in a mask, got {depth}: regroup it, "
            "or give it as masks.blocks(layout, block_size) or masks.from_mod(function)"
        )
    object.__setattr__(mask, "_depth", depth)


def whole_number(name: str, value: Any, least: int, hint: str = "") -> int:
    """Checks that `value` is an integer of at least `least`, and returns it.

    A value beyond any sequence's length is cut to MAX_LENGTH, which means the same and fits int32.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {number}{hint}")
    return min(number, MAX_LENGTH)


class CountsTokens:
    """A mask that counts from a document's start. Version 1 of its pickle counted from the row's, and still does."""

    def _by_row(self) -> type:
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pickle_version": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("pickle_version", 1) == 1:
            object.__setattr__(self, "__class__", self._by_row())
