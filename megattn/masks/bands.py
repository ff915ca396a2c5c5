"""Masks in which each query sees one range of keys."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from megattn.formulas.graph import Array
from megattn.masks.base import MAX_LENGTH, CountsTokens, Mask, whole_number
from megattn.masks.pairs import Bounds, Pairs, Rectangles


class _Band(Mask):
    @abstractmethod
    def _range(self, position: Array) -> tuple[Array | None, Array]:
        """Returns the first key that a query sees, or None for no limit, and the last. Neither may fall as `position`
        grows.
        """

    def allows(self, pairs: Pairs) -> Array:
        first, last = self._range(pairs.position)
        return pairs.key <= last if first is None else (pairs.key >= first) & (pairs.key <= last)

    def bounds(self, area: Rectangles) -> Bounds:
        (top_first, top_last), (bottom_first, bottom_last) = map(self._range, area.positions)
        some, every = area.first_key <= bottom_last, area.last_key <= top_last
        if top_first is None:
            return Bounds(some, every)
        return Bounds(some & (area.last_key >= top_first), every & (area.first_key >= bottom_first))


@dataclass(frozen=True, repr=False)
class Causal(_Band):
    def _range(self, position: Array) -> tuple[None, Array]:
        return None, position

    def __repr__(self) -> str:
        return "causal()"


@dataclass(frozen=True, repr=False)
class Window(_Band):
    left: int
    right: int

    def _range(self, position: Array) -> tuple[Array, Array]:
        return position - self.left, position + self.right

    def __repr__(self) -> str:
        return f"window({self.left}, {self.right})"


@dataclass(frozen=True, repr=False)
class Chunked(_Band, CountsTokens):
    size: int

    def _range(self, position: Array) -> tuple[Array, Array]:
        start = position - position % self.size
        return start, start + (self.size - 1)

    def __repr__(self) -> str:
        return f"chunked({self.size})"

    def _by_row(self) -> type:
        return RowChunks


class RowChunks(Chunked):
    """Chunks that count from the start of the row, whatever its documents are."""

    def __repr__(self) -> str:
        return f"chunked({self.size}) by row"


@dataclass(frozen=True, repr=False)
class Prefix(_Band, CountsTokens):
    length: int

    def _range(self, position: Array) -> tuple[None, int]:
        return None, self.length - 1

    def __repr__(self) -> str:
        return f"prefix({self.length})"

    def _by_row(self) -> type:
        return RowPrefix


class RowPrefix(Prefix):
    def __repr__(self) -> str:
        return f"prefix({self.length}) by row"


def causal() -> Mask:
    """Each query sees its own position and all before it."""
    return Causal()


def window(left: int, right: int = 0) -> Mask:
    """Each query sees itself, `left` keys before and `right` after. Hugging Face's window W is `window(W - 1)`."""
    hint = "; for no limit to the left use causal(), and to the right a number as large as the sequence"
    return Window(whole_number("window's left", left, 0, hint), whole_number("window's right", right, 0, hint))


def band(left: int | None, right: int | None) -> Mask | None:
    """Returns the simplest mask for a window. A side that is None, or -1 as in Megatron, has no limit."""
    left, right = (None if side == -1 else side for side in (left, right))
    if left is None and right in (None, 0):
        return None if right is None else causal()
    return window(MAX_LENGTH if left is None else left, MAX_LENGTH if right is None else right)


def chunked(size: int) -> Mask:
    """Cuts each document into chunks of `size` tokens. A query sees all of its own, unless you add `& causal()`."""
    return Chunked(whole_number("chunked's size", size, 1))


def prefix(length: int) -> Mask:
    """Every query sees the first `length` keys of its document. `causal() | prefix(n)` is a prefix LM."""
    return Prefix(whole_number("prefix's length", length, 0))
