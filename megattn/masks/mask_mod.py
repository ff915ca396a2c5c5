"""Masks written as FlexAttention's mask_mod functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from megattn.formulas.graph import Array, Formula, Node
from megattn.formulas.intervals import Interval, bound
from megattn.masks.base import MAX_LENGTH, Mask, Trace
from megattn.masks.pairs import Bounds, Pairs, Rectangles


@dataclass(frozen=True, repr=False)
class Mod(Mask):
    """A mask_mod that is not yet traced. Each call traces the function again, and puts a `Traced` in its place."""

    function: Callable[..., Any]

    def allows(self, pairs: Any) -> NoReturn:
        raise TypeError(f"{self} has not been traced")

    def bounds(self, area: Rectangles) -> NoReturn:
        self.allows(area)

    def _traced(self, trace: Trace) -> Mask:
        return Traced(*trace(self.function))

    def _has_mods(self) -> bool:
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> Mod:
        return self  # A copy of the function would no longer follow the tensors that the original captured.

    def __repr__(self) -> str:
        return f"from_mod({getattr(self.function, '__name__', self.function)})"


@dataclass(frozen=True, repr=False)
class Traced(Mask):
    """A mask_mod as a formula."""

    formula: Formula
    by_head: bool

    def allows(self, pairs: Pairs) -> Array:
        return self.formula(pairs.library, pairs.read)

    def bounds(self, area: Rectangles) -> Bounds:
        def read(node: Node) -> Interval | None:
            if node.op in ("query", "key"):
                return Interval(*(area[1:3] if node.op == "query" else area[3:5]))
            if node.op == "captured":
                return area.captured(node.value)
            known = area.head if node.op == "head" else area.batch
            return Interval(0, MAX_LENGTH) if known is None else Interval(known, known)

        every, some = bound(self.formula, area.library, read)
        nowhere = (area.first_query < 0) & (area.first_key < 0)  # gives the results the rectangles' shape
        return Bounds(some | nowhere, every | nowhere)

    def _varies_by_head(self) -> bool:
        return self.by_head

    def __repr__(self) -> str:
        return f"from_mod(<{len(self.formula.nodes)} operations>)"


def first_queries(count: int) -> Mask:
    """Returns a mask under which the first `count` queries see every key, and the others see none."""
    return Traced(
        Formula((Node("query", "int"), Node("constant", "int", (), count), Node("lt", "bool", (0, 1)))), False
    )


def from_mod(mask_mod: Callable[..., Any]) -> Mask:
    """The mask of a FlexAttention `mask_mod(b, h, q_idx, kv_idx)`. As there, `q_idx` counts from the first query.

    The function may read tensors that it captured, and the result follows their values at each call.
    """
    if not callable(mask_mod):
        hint = ": use from_block_mask" if hasattr(mask_mod, "kv_indices") else ""
        raise TypeError(f"from_mod takes a function (b, h, q_idx, kv_idx), got {type(mask_mod).__name__}{hint}")
    return Mod(mask_mod)
