"""Defines formulas as lists of nodes, and evaluates them with numpy, torch or JAX."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any  # a numpy, torch or JAX array
Kind = Literal["bool", "int", "float"]
INDICES = ("batch", "head", "query", "key")  # in the order of a call's axes


@dataclass(frozen=True)
class Node:
    """One node of a formula: an operation on earlier nodes, a "constant", or an input.

    The inputs are "score", "captured" and the names in INDICES. An operation is named as in Python's `operator` module,
    or else as in numpy. All the arguments of an operation have the same kind, except for the condition of "where".
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    value: Any = None  # a constant's number, or a captured input's index among the call's captured inputs


@dataclass(frozen=True)
class Captured:
    """Describes an input that torch computed from the tensors that a mod captured.

    The input's shape is [B or 1, H or 1, Sq or 1, Sk or 1]. `along` says what the input varies with: "query", "key",
    "pair" or "diagonal". An input that varies with neither query nor key counts as "query". A "diagonal" input instead
    has the shape [B or 1, H or 1, 1, Sq + Sk - 1], and is indexed by query - key + Sk - 1.
    """

    along: str
    trained: bool = False

    def at(self, x: np.ndarray, queries: np.ndarray, keys: np.ndarray, k_len: int) -> np.ndarray:
        """Returns the values of `x` at these queries and keys, in a shape that broadcasts to [B, H, queries, keys]."""
        if self.along == "diagonal":
            return x[:, :, 0, queries[:, None] - keys + (k_len - 1)]
        x = x[:, :, queries] if x.shape[2] > 1 else x
        return x[..., keys] if x.shape[3] > 1 else x


@dataclass(frozen=True)
class Formula:
    """An elementwise function, as a list of nodes in evaluation order. The last node is the result."""

    nodes: tuple[Node, ...]

    def __call__(self, library: Library, read: Callable[[Node], Array]) -> Array:
        return evaluate(self.nodes, [len(self.nodes) - 1], library, read)[0]


class Library(NamedTuple):
    """Tells a formula how to compute with one array library."""

    module: Any
    cast: Callable[[Array, Kind], Array]
    constant: Callable[[Any, Kind], Array]
    special: Mapping[str, Callable[..., Array]]  # the operations that neither `module` nor an operator provides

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
    special={"erf": lambda x: np.vectorize(math.erf, [np.float32])(x)},  # Dynamo cannot hold a vectorize object.
)


def is_input(node: Node) -> bool:
    return not node.args and node.op != "constant"


def needed(nodes: Sequence[Node], results: Iterable[int], given: Callable[[int], bool] = lambda _: False) -> list[int]:
    """Returns the indices of the nodes that `results` depend on, in evaluation order.

    A node for which `given` is true counts as already computed, so its arguments are not followed.
    """
    wanted = set(results)
    for index in range(max(wanted, default=-1), -1, -1):
        if index in wanted and not given(index):
            wanted.update(nodes[index].args)
    return sorted(wanted)


def evaluate(nodes: Sequence[Node], results: list[int], library: Library, read: Callable[[Node], Array]) -> list[Array]:
    """Returns the values of the nodes at the indices `results`. `read` returns the value of each input node."""
    values: dict[int, Array] = {}
    for index in needed(nodes, results):
        node = nodes[index]
        values[index] = read(node) if is_input(node) else library.apply(node, [values[arg] for arg in node.args])
    return [values[index] for index in results]


class Builder:
    """A growing list of nodes without duplicates. Adding a node a second time returns its existing index."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._known = {node: index for index, node in enumerate(self.nodes)}

    def add(self, node: Node) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]
