"""Bounds a formula over ranges of its inputs, which shows whether a tile is empty, full or partial.

Every rule errs towards a wider interval. The interval of a boolean is the pair (always true, ever true). An unknown
integer spans all of int32. An unknown float has NaN at both ends, because the float may itself be NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megattn.formulas.graph import Array, Formula, Kind, Library, Node, is_input

_UNKNOWN = {"bool": (False, True), "int": (-(2**31), 2**31 - 1), "float": (math.nan, math.nan)}
_RISING = ("minimum", "maximum", "exp", "exp2", "log", "log1p", "tanh", "sqrt", "erf", "floor", "detach")
_SLACK = 1e-4  # a TPU divides and takes logarithms less exactly than a CPU
_SAFE = 2.0**31 - 1024  # a result whose float32 magnitude is below this has not overflowed int32


class Interval(NamedTuple):
    low: Array
    high: Array


def bound(formula: Formula, library: Library, read: Callable[[Node], Interval | None]) -> Interval:
    """Returns an interval that holds the formula's result. `read` returns an input's range, or None if unknown."""
    rules, found = _Rules(library), list[Interval]()
    with np.errstate(all="ignore"):
        for node in formula.nodes:
            if is_input(node):
                given = read(node) or rules.unknown(node.kind)
                found.append(Interval(*(library.cast(end, node.kind) for end in given)))
            else:
                kinds = [formula.nodes[arg].kind for arg in node.args]
                found.append(rules.apply(node, kinds, [found[arg] for arg in node.args]))
    return found[-1]


class _Rules:
    def __init__(self, library: Library) -> None:
        self.library, self.xp = library, library.module

    def unknown(self, kind: Kind) -> Interval:
        return Interval(*(self.library.constant(end, kind) for end in _UNKNOWN[kind]))

    def apply(self, node: Node, kinds: list[Kind], args: list[Interval]) -> Interval:
        if node.op == "constant":
            return Interval(*[self.library.apply(node, ())] * 2)
        if node.kind == "bool":
            return _logic(node.op, *args)
        result = self._arithmetic(node, kinds, *args)
        if node.kind == "int":
            return result
        low, high = result
        wider = Interval(low - (abs(low) + _SLACK) * _SLACK, high + (abs(high) + _SLACK) * _SLACK)
        return self._only(wider.low <= wider.high, wider, "float")  # if either end is NaN, both ends become NaN

    def _arithmetic(self, node: Node, kinds: list[Kind], a: Interval, *rest: Interval) -> Interval:
        op, xp, b = node.op, self.xp, rest[0] if rest else a
        if op in _RISING or op == "cast":
            ends = Interval(*(self.library.apply(node, ends) for ends in zip(a, *rest, strict=True)))
            fits = (abs(a.low) < _SAFE) & (abs(a.high) < _SAFE) if kinds[0] != node.kind == "int" else True
            return ends if fits is True or kinds[0] == "bool" else self._only(fits, ends, node.kind)
        if op == "where":
            either = xp.minimum(b.low, rest[1].low), xp.maximum(b.high, rest[1].high)
            return Interval(*(xp.where(a.low, x, xp.where(a.high, y, z)) for x, y, z in zip(b, either, rest[1])))  # noqa: B905
        if op in ("add", "sub", "mul", "neg"):
            return self._corners(node, a, *rest)
        if op == "abs":
            least, most = xp.maximum(xp.maximum(a.low, -a.high), 0), xp.maximum(-a.low, a.high)
            return self._only(a.low != -(2**31), Interval(least, most), node.kind)
        if op in ("truediv", "floordiv"):
            return self._only(b.low > 0, self._corners(node, a, b), node.kind)
        return self._integers(node, a, b) if node.kind == "int" else self.unknown("float")

    def _integers(self, node: Node, a: Interval, b: Interval) -> Interval:
        op, xp, fixed = node.op, self.xp, b.low == b.high
        if op == "mod":
            unbroken = fixed & (a.low // b.low == a.high // b.low)
            ends = xp.where(unbroken, a.low % b.low, 0), xp.where(unbroken, a.high % b.low, b.high - 1)
            return self._only(b.low > 0, Interval(*ends), "int")
        if op == "rshift":
            return self._only(fixed, Interval(a.low >> b.low, a.high >> b.low), "int")
        if op == "lshift":
            scaled = self._corners(Node("mul", "int"), a, Interval(1 << b.low, 1 << b.high))
            return self._only((b.low >= 0) & (b.high < 31), scaled, "int")
        if op == "invert":
            return Interval(~a.high, ~a.low)
        most = xp.minimum(a.high, b.high) if op == "and_" else self._corners(Node("add", "int"), a, b).high
        return self._only((a.low >= 0) & (b.low >= 0), Interval(0 * most, most), "int")

    def _corners(self, node: Node, a: Interval, *rest: Interval) -> Interval:
        """Bounds an operation that is monotonic in each argument, by evaluating it at the corners of the ranges."""
        corners = [(x, y) for x in a for y in rest[0]] if rest else [(x,) for x in a]
        values = [self.library.apply(node, corner) for corner in corners]
        ends = Interval(functools.reduce(self.xp.minimum, values), functools.reduce(self.xp.maximum, values))
        if node.kind == "float" or node.op == "floordiv":
            return ends
        sizes = (abs(self.library.apply(node, [self.library.cast(x, "float") for x in corner])) for corner in corners)
        return self._only(functools.reduce(self.xp.maximum, sizes) < _SAFE, ends, "int")

    def _only(self, valid: Array, ends: Interval, kind: Kind) -> Interval:
        """Returns `ends` where `valid` is true, and the unknown interval elsewhere."""
        return Interval(*(self.xp.where(valid, x, y) for x, y in zip(ends, self.unknown(kind), strict=True)))


def _logic(op: str, a: Interval, *rest: Interval) -> Interval:
    """Bounds a logical operation or a comparison. Each comparison is written so that NaN leaves it undecided."""
    if op == "invert":
        return Interval(~a.high, ~a.low)
    (b,) = rest
    if op == "and_":
        return Interval(a.low & b.low, a.high & b.high)
    if op == "or_":
        return Interval(a.low | b.low, a.high | b.high)
    if op == "xor":
        return _logic("and_", _logic("or_", a, b), _logic("invert", _logic("and_", a, b)))
    if op == "lt":
        return Interval(a.high < b.low, ~(a.low >= b.high))
    if op == "le":
        return Interval(a.high <= b.low, ~(a.low > b.high))
    equal = _logic("and_", _logic("le", a, b), _logic("le", b, a))
    return equal if op == "eq" else _logic("invert", equal)
