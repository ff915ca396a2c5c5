"""Differentiates a score_mod symbolically.

A score_mod is elementwise, so each derivative is just another formula, which every back end can evaluate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from megattn.formulas.graph import Array, Builder, Captured, Formula, Library, Node, evaluate

_SCORE = Node("score", "float")


class Modified(NamedTuple):
    """A score_mod's result, and its derivatives with respect to the score and to each trained captured input.

    A derivative that is constant is a Python float instead of an array.
    """

    score: Array
    by_score: Array
    by_captured: dict[int, Array]


def with_derivatives(
    formula: Formula, captured: tuple[Captured, ...], library: Library, read: Callable[[Node], Array]
) -> Modified:
    """Evaluates a score_mod's formula together with its derivatives. `read` returns the value of each input node."""
    trained = tuple(place for place, each in enumerate(captured) if each.trained)
    nodes, slopes = _differentiated(formula, trained)
    varying = [index for index in slopes if nodes[index].op != "constant"]
    score, *arrays = evaluate(nodes, [len(formula.nodes) - 1, *varying], library, read)
    found = dict(zip(varying, arrays, strict=True))
    by_score, *by_captured = (found.get(index, nodes[index].value) for index in slopes)
    return Modified(score, by_score, dict(zip(trained, by_captured, strict=True)))


def chain(cotangent: Array, slope: Array, library: Library) -> Array:
    """Applies the chain rule: returns `cotangent * slope`, but 0 wherever the cotangent is 0.

    A masked pair has a cotangent of 0 and may have a slope that is not finite, so the plain product could be NaN.
    """
    if isinstance(slope, float):
        return cotangent if slope == 1 else cotangent * slope
    return library.module.where(cotangent == 0, cotangent, cotangent * slope)


@functools.lru_cache(256)
def _differentiated(formula: Formula, trained: tuple[int, ...]) -> tuple[list[Node], list[int]]:
    algebra, results = _Algebra(formula.nodes), []
    for variable in (_SCORE, *(Node("captured", "float", (), place) for place in trained)):
        slopes: list[int] = []
        for index, node in enumerate(formula.nodes):
            given = [slopes[arg] for arg in node.args]
            if node.kind == "float" and any(slope != algebra.zero for slope in given):
                slopes.append(algebra.slope(node.op, index, node.args, given))
            else:
                slopes.append(algebra.one if node == variable else algebra.zero)
        results.append(slopes[-1])
    return algebra.nodes, results


class _Algebra(Builder):
    """Builds the nodes of a derivative, and simplifies away products with 0 or 1 and sums with 0."""

    @functools.cached_property
    def zero(self) -> int:
        return self.number(0.0)

    @functools.cached_property
    def one(self) -> int:
        return self.number(1.0)

    def number(self, value: float) -> int:
        return self.add(Node("constant", "float", (), value))

    def op(self, name: str, *args: int) -> int:
        return self.add(Node(name, "bool" if name in ("lt", "eq") else "float", args))

    def plus(self, a: int, b: int) -> int:
        return a if b == self.zero else b if a == self.zero else self.op("add", a, b)

    def times(self, a: int, b: int) -> int:
        if self.zero in (a, b):
            return self.zero
        return a if b == self.one else b if a == self.one else self.op("mul", a, b)

    def negated(self, a: int) -> int:
        return self.times(a, self.number(-1.0))

    def slope(self, name: str, result: int, args: tuple[int, ...], slopes: list[int]) -> int:
        if name == "where":  # select instead of multiplying, because the branch not taken may be NaN
            return self.op("where", args[0], *slopes[1:])
        if name in ("minimum", "maximum"):
            first = self.op("lt", *(args if name == "minimum" else args[::-1]))
            tied = self.times(self.plus(*slopes), self.number(0.5))
            return self.op("where", self.op("eq", *args), tied, self.op("where", first, *slopes))
        terms = map(self.times, self._partials(name, result, *args), slopes)
        return functools.reduce(self.plus, terms, self.zero)

    def _partials(self, name: str, y: int, x: int, other: int = -1) -> list[int]:
        op, times, number, one, zero = self.op, self.times, self.number, self.one, self.zero
        rules: dict[str, Callable[[], list[int]]] = {
            "add": lambda: [one, one],
            "sub": lambda: [one, number(-1.0)],
            "mul": lambda: [other, x],
            "truediv": lambda: [op("truediv", one, other), self.negated(op("truediv", y, other))],
            "mod": lambda: [one, self.negated(op("floor", op("truediv", x, other)))],
            "pow": lambda: [times(other, op("pow", x, op("sub", other, one))), times(y, op("log", x))],
            "neg": lambda: [number(-1.0)],
            "abs": lambda: [op("sub", op("cast", op("lt", zero, x)), op("cast", op("lt", x, zero)))],
            "exp": lambda: [y],
            "exp2": lambda: [times(y, number(math.log(2)))],
            "log": lambda: [op("truediv", one, x)],
            "log1p": lambda: [op("truediv", one, op("add", one, x))],
            "tanh": lambda: [op("sub", one, times(y, y))],
            "sqrt": lambda: [op("truediv", number(0.5), y)],
            "sin": lambda: [op("cos", x)],
            "cos": lambda: [self.negated(op("sin", x))],
            "erf": lambda: [times(op("exp", self.negated(times(x, x))), number(2 / math.sqrt(math.pi)))],
            "floor": list,
            "detach": list,
        }
        return rules[name]()
