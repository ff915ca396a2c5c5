"""Turns one call's mods into formulas for the back ends, and the tensors that those formulas read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from megattn.formulas.graph import INDICES, Builder, Captured, Formula, Node, needed
from megattn.formulas.tracing import operations  # noqa: F401  (it gives the values their operations)
from megattn.formulas.tracing.grid import Checks, Grid
from megattn.formulas.tracing.record import Line, Record, refusal
from megattn.formulas.tracing.values import Value, kind_of


class BuiltInMod:
    """Marks a score_mod of `megattn.mods`. It is made for a number of heads, and its `q_idx` is a position among the
    keys, as in the built-in masks."""

    heads: int


def as_function(mod: Any) -> Any:
    """torch.compile 2.9 crashes on calling a frozen dataclass that was made in the graph, but can call its method."""
    return mod if isinstance(mod, (FunctionType, MethodType, partial, torch.nn.Module)) else mod.__call__


def fitted(score_mod: Any, sizes: Sequence[int]) -> Any:
    """Returns the score_mod for a call of these sizes, as one whose `q_idx` counts from the first query."""
    if not isinstance(score_mod, BuiltInMod):
        return score_mod
    if score_mod.heads != sizes[1]:
        name = type(score_mod).__name__
        raise ValueError(f"the score_mod {name}({score_mod.heads}) got {sizes[1]} query heads: use {name}({sizes[1]})")
    mod, offset = as_function(score_mod), sizes[3] - sizes[2]
    if statically_known_true(offset == 0):
        return mod
    return lambda score, b, h, q_idx, kv_idx: mod(score, b, h, q_idx + offset, kv_idx)


class Binding:
    """Traces the mods of one call, whose `sizes` are (B, H, Sq, Sk). `captured` and `tensors` grow with each mod.

    With `trains_all`, every float that a score_mod captures is differentiated. That is for torch.func and forward mode,
    where `requires_grad` does not tell which ones need it.
    """

    def __init__(
        self, sizes: Sequence[int], device: torch.device, dtype: torch.dtype, trains_all: bool = False
    ) -> None:
        self.record, self.sizes, self.checks, self.trains_all = Record(device, dtype), sizes, Checks(), trains_all
        self.captured: list[Captured] = []
        self.tensors: list[Tensor] = []
        self._grids = [Grid(self.record, sizes, self.checks, diagonal) for diagonal in (False, True)]

    def mask_mod(self, function: Callable[..., Any]) -> tuple[Formula, bool]:
        """Returns a mask_mod's formula, and whether that differs among heads."""
        with torch.enable_grad():
            indices = self._indices()
            result = self._call("mask_mod(b, h, q_idx, kv_idx)", function, indices)
            if kind_of(result) != "bool":
                raise refusal(f"a mask_mod must return a boolean, got {kind_of(result)}", _start_of(function))
            if result.is_constant:
                result = indices[2] >= 0 if result.node.value else indices[2] < 0
        return self._formula(result, function, trains=False), "head" in self.record.facts[result.index].inputs

    def score_mod(self, function: Callable[..., Any]) -> Formula:
        with torch.enable_grad():
            result = self._call("score_mod(score, b, h, q_idx, kv_idx)", fitted(function, self.sizes), self.arguments())
            result = result.lift(result, "float")
        return self._formula(result, function, trains=True)

    def arguments(self) -> list[Value]:
        """Returns what a score_mod takes. A mask_mod takes all but the first."""
        indices = self._indices()
        return [Value(self.record, self.record.note(Node("score", "float"))), *indices]

    def _indices(self) -> list[Any]:
        return [Value(self.record, self.record.note(Node(name, "int"))) for name in INDICES]

    def _call(self, form: str, function: Callable[..., Any], arguments: list[Value]) -> Any:
        try:
            result = function(*arguments)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:  # the call itself failed
                raise TypeError(f"{function!r} must take the arguments of {form}: {error}") from None
            raise
        if result is None:
            raise refusal(f"{form} must return a value, got None", _start_of(function))
        return arguments[0].lift(result)

    def _formula(self, result: Value, function: Callable[..., Any], trains: bool) -> Formula:
        nodes, built, renamed = self.record.nodes, Builder(), dict[int, int]()
        for index in needed(nodes, [result.index], given=lambda index: bool(self._along(index))):
            node = nodes[index]
            if self._along(index):
                renamed[index] = self._capture(index, built, function, trains)
            elif node.op == "constant" and node.kind == "int" and not -(2**31) <= node.value < 2**31:
                raise refusal(f"a mod's integers are 32 bits wide, got {node.value}", _start_of(function))
            else:
                renamed[index] = built.add(replace(node, args=tuple(renamed[arg] for arg in node.args)))
        return Formula(tuple(built.nodes))

    def _along(self, index: int) -> str | None:
        """Returns the kind of captured input that will hold a node's values, or None if the back end computes them."""
        facts = self.record.facts[index]
        if not facts.foreign or "score" in facts.inputs:
            return None
        if not facts.joint:
            return "key" if "key" in facts.inputs else "query"
        if facts.foreign_pair and facts.drift == 0:
            return "diagonal"
        return "pair" if self.record.nodes[index].op == "foreign" else None

    def _capture(self, index: int, built: Builder, function: Callable[..., Any], trains: bool) -> int:
        along, kind = str(self._along(index)), self.record.nodes[index].kind
        tensor = self._grids[along == "diagonal"][index]
        if kind == "int":
            problem = "a mod's integers are 32 bits wide, and a captured one is not"
            self.checks.require((tensor >= -(2**31)) & (tensor < 2**31), problem, _start_of(function))
        trained = trains and kind == "float" and (self.trains_all or (tensor.requires_grad and torch.is_grad_enabled()))
        self.captured.append(Captured(along, trained))
        self.tensors.append(tensor if trained else tensor.detach() if kind == "float" else tensor.int())
        read = built.add(Node("captured", "float" if kind == "float" else "int", (), len(self.tensors) - 1))
        if kind != "bool":
            return read
        return built.add(Node("ne", kind, (read, built.add(Node("constant", "int", (), 0)))))


def trace_on_host(bind: Callable[[Any], Any], row: int, head: int, q_len: int, k_len: int) -> tuple[Any, list[Any]]:
    """Traces a mask's mods on the CPU.

    Returns `bind(trace)`, and each captured input of one row and head as a numpy array, with its kind.
    """
    binding = Binding((row + 1, head + 1, q_len, k_len), torch.device("cpu"), torch.float32)
    bound = bind(binding.mask_mod)
    return bound, [(x[-1:, -1:].numpy(), kind) for x, kind in zip(binding.tensors, binding.captured, strict=True)]


def _start_of(function: Callable[..., Any]) -> Line:
    code = getattr(inspect.unwrap(getattr(function, "forward", getattr(function, "func", function))), "__code__", None)
    return Line(repr(function), 0) if code is None else Line(code.co_filename, code.co_firstlineno)
