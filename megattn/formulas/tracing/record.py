"""Records the nodes of one trace, together with what is known about each node."""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from megattn.formulas.graph import Builder, Kind, Node

MOST_NODES = 2000  # the limit exists because the kernel unrolls each node many times
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class Line(NamedTuple):
    file: str
    number: int

    @classmethod
    def of_user(cls) -> Line:
        frame: FrameType | Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}: {linecache.getline(self.file, self.number).strip()}".rstrip(": ")


def refusal(problem: str, line: Line | None = None) -> ValueError:
    """Returns a ValueError that points at `line`, or else at the line of the user's mod that is running."""
    return ValueError(f"{problem}\n  in {line or Line.of_user()}")


class Facts(NamedTuple):
    """What is known about the value of one node."""

    inputs: frozenset[str] = frozenset()  # which of "score" and the four indices the value depends on
    # How much the value changes when query and key both rise by 1, or None if that amount is not constant. For example,
    # query - key has a drift of 0.
    drift: int | None = 0
    foreign: bool = False  # whether the value depends on a "foreign" node, which only torch can compute
    foreign_pair: bool = False  # whether such a foreign node depends on both query and key
    trained: bool = False  # whether a gradient flows through the value

    @property
    def joint(self) -> bool:
        """Whether the value depends on both query and key."""
        return {"query", "key"} <= self.inputs


class Foreign(NamedTuple):
    """The action of a "foreign" node, which either looks its arguments up in a table or calls a function on them."""

    source: torch.Tensor | Callable[..., torch.Tensor]
    line: Line


class Record(Builder):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self.facts: list[Facts] = []
        self.foreign: list[Foreign] = []

    def note(self, node: Node) -> int:
        index = self.add(node)
        if index == len(self.facts):
            self.facts.append(self._facts_of(node))
        if index >= MOST_NODES:
            raise refusal(f"a mod may have {MOST_NODES} operations at most: look the result up in a table instead")
        if self.facts[index].trained and not torch.is_grad_enabled():
            raise refusal(
                "a mod's gradient cannot be changed by an autograd.Function or by no_grad: "
                "write it with torch's own functions, and .detach() what should have no gradient"
            )
        return index

    def note_foreign(self, source: Any, kind: Kind, args: tuple[int, ...]) -> int:
        place = next((n for n, known in enumerate(self.foreign) if known.source is source), len(self.foreign))
        if place == len(self.foreign):
            self.foreign.append(Foreign(source, Line.of_user()))
        return self.note(Node("foreign", kind, args, place))

    def _facts_of(self, node: Node) -> Facts:
        if not node.args and node.op not in ("constant", "foreign"):
            drift = None if node.op == "score" else int(node.op in ("query", "key"))
            return Facts(frozenset([node.op]), drift, trained=node.op == "score")
        given, foreign = [self.facts[arg] for arg in node.args], node.op == "foreign"
        inputs = functools.reduce(frozenset.union, (each.inputs for each in given), frozenset[str]())
        trained = any(each.trained for each in given)
        trained |= foreign and getattr(self.foreign[node.value].source, "requires_grad", False)
        return Facts(
            inputs,
            self._drift(node, [each.drift for each in given]),
            foreign or any(each.foreign for each in given),
            (foreign and Facts(inputs).joint) or any(each.foreign_pair for each in given),
            trained and node.kind == "float" and node.op != "detach",
        )

    def _drift(self, node: Node, drifts: list[Any]) -> int | None:
        if None in drifts:
            return None
        if not any(drifts):
            return 0
        first, last, alike = drifts[0], drifts[-1], len(set(drifts)) == 1
        factors = [self.nodes[arg].value for arg in node.args if self.nodes[arg].op == "constant"]
        if node.op == "mul" and factors and float(factors[0]).is_integer():
            return int(sum(drifts) * factors[0])
        if alike and node.op in ("lt", "le", "eq", "ne"):
            return 0
        if (alike and node.op in ("minimum", "maximum")) or (node.op == "cast" and node.kind == "float"):
            return int(first)
        return {"add": first + last, "sub": first - last, "neg": -first}.get(node.op)
