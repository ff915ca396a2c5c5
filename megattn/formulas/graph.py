"""Formulas, and their evaluation with numpy, torch or JAX."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any  # of numpy, torch or JAX
Kind = Literal["bool", "int", "float"]
INDICES = ("batch", "head", "query", "key")  # in the order of a call's axes


@dataclass(frozen=True)
class Node:
    """An operation on earlier nodes, a "constant", or an input: "score", one of INDICES, or "captured".

    Operations bear the names of Python's `operator` module, or else of numpy. The arguments of one have one kind,
    except for the condition of "where".
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    value: Any = None  # a constant's number, or a captured input's place among the call's


@dataclass(frozen=True)
class Captured:
    """Values that torch computed from a mod's captured tensors, as [B or 1, H or 1, Sq or 1, Sk or 1].

    `along` is "query" (which covers what is the same for all queries), "key", "pair" or "diagonal". The last is
    [B or 1, H or 1, 1, Sq + Sk - 1], indexed by query - key + Sk - 1.
    """

    along: str
    trained: bool = False

    def at(self, x: np.ndarray, queries: np.ndarray, keys: np.ndarray, k_len: int) -> np.ndarray:
        """The values of `x` for these queries and keys, which broadcast to [B, H, queries, keys]."""
        if self.along == "diagonal":
            return x[:, :, 0, queries[:, None] - keys + (k_len - 1)]
        x = x[:, :, queries] if x.shape[2] > 1 else x
        return x[..., keys] if x.shape[3] > 1 else x


@dataclass(frozen=True)
class Formula:
    """The last node is its result."""

    nodes: tuple[Node, ...]

    def __call__(self, library: Library, read: Callable[[Node], Array]) -> Array:
        return evaluate(self.nodes, [len(self.nodes) - 1], library, read)[0]


class Library(NamedTuple):
    """How one array library computes."""

    module: Any
    cast: Callable[[Array, Kind], Array]
    constant: Callable[[Any, Kind], Array]
    special: Mapping[str, Callable[..., Array]]  # the operations that its module or its operators lack

    def apply(self, node: Node, args: Sequence[Array]) -> Array:
        if node.op == "constant":
            return self.constant(node.value, node.kind)
        if node.op == "cast":
            return self.cast(args[0], node.kind)
        if node.op in self.special:
            return self.special[node.op](*args)
        if node.op == "detach":
            return args[0]
        return getattr(operator if hasattr(operator, node.op) else self.module, node.op)(*args)


_DTYPES = {"bool": np.bool_, "int": np.int32, "float": np.float32}
NUMPY = Library(
    np,
    cast=lambda x, kind: np.asarray(x).astype(_DTYPES[kind]),
    constant=lambda value, kind: np.asarray(value, _DTYPES[kind]),
    special={"erf": np.vectorize(math.erf, [np.float32])},
)


def is_input(node: Node) -> bool:
    return not node.args and node.op != "constant"


def needed(nodes: Sequence[Node], results: Iterable[int], given: Callable[[int], bool] = lambda _: False) -> list[int]:
    """The nodes that the results depend on, in order. The arguments of a `given` node are not followed."""
    wanted = set(results)
    for index in range(max(wanted, default=-1), -1, -1):
        if index in wanted and not given(index):
            wanted.update(nodes[index].args)
    return sorted(wanted)


def evaluate(nodes: Sequence[Node], results: list[int], library: Library, read: Callable[[Node], Array]) -> list[Array]:
    """`read` gives the value of each input."""
    values: dict[int, Array] = {}
    for index in needed(nodes, results):
        node = nodes[index]
        values[index] = read(node) if is_input(node) else library.apply(node, [values[arg] for arg in node.args])
    return [values[index] for index in results]


class Builder:
    """A growing list of nodes, in which equal ones are one."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._known = {node: index for index, node in enumerate(self.nodes)}

    def add(self, node: Node) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]
