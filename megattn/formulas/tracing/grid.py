"""Computes the parts of a trace that read captured tensors. It uses torch, so that autograd reaches those tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.formulas.graph import INDICES, Node, is_input, needed
from megattn.formulas.tensors import torch_library
from megattn.formulas.tracing.record import Line, Record, refusal

_GENTLE = ("add", "sub", "neg", "where", "cast")  # Their slopes are always finite.


class Checks:
    """Collects checks on the values of tensors.

    On the CPU a failed check raises an error. Reading a result back from an accelerator would stall the device, and a
    compiled graph cannot branch on one. So there a failed check turns the output into NaN instead.
    """

    def __init__(self) -> None:
        self.passed: Tensor | None = None

    def require(self, holds: Tensor, problem: str, line: Line) -> None:
        if holds.is_cpu and type(holds) is Tensor:
            if not holds.all():
                raise refusal(problem, line)
        else:
            self.passed = holds.all() if self.passed is None else self.passed & holds.all()


def nan_unless(passed: Tensor | None, x: Tensor) -> Tensor:
    """Returns `x`, or NaN in its place if `Checks.passed` is False."""
    if passed is None:
        return x
    local = x.to_local() if hasattr(x, "to_local") else x
    result = local * torch.where(passed, 1.0, math.nan).to(x.dtype)
    return _like_dtensor(x, result) if hasattr(x, "to_local") else result


def _like_dtensor(x: Any, local: Tensor) -> Tensor:
    return type(x).from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


class Grid:
    """Evaluates a record's nodes as 4-D tensors over (batch, head, query, key), or over the diagonals."""

    def __init__(self, record: Record, sizes: Sequence[int], checks: Checks, diagonal: bool) -> None:
        self.record, self.sizes, self.checks, self.diagonal = record, sizes, checks, diagonal
        self.library = torch_library(record.device, record.dtype, torch.int64)
        self._values: dict[int, Tensor] = {}

    def __getitem__(self, result: int) -> Tensor:
        nodes, values = self.record.nodes, self._values
        for index in needed(nodes, [result]):
            if index not in values:
                value = self._compute(node := nodes[index], args := [values[arg] for arg in node.args])
                if node.op not in _GENTLE and value.requires_grad and any(arg.requires_grad for arg in args):
                    # A hidden pair has a cotangent of 0, which a slope that is not finite would turn into NaN.
                    is_tame = value.isfinite() & (args[0] != 0) if node.op == "sqrt" else value.isfinite()
                    args = [torch.where(is_tame, arg, arg.detach()) if arg.requires_grad else arg for arg in args]
                    value = self._compute(node, args)
                values[index] = value if value.ndim == 4 else value.reshape(1, 1, 1, 1)
        return values[result]

    def _compute(self, node: Node, args: list[Tensor]) -> Tensor:
        if node.op != "foreign":
            return self._indices(node.op) if is_input(node) else self.library.apply(node, args)
        source, line = self.record.foreign[node.value]
        if isinstance(source, Tensor):
            table = source.full_tensor() if hasattr(source, "full_tensor") else source
            table = self.library.cast(table.to(self.record.device), "float" if node.kind == "float" else "int")
            return self.library.cast(self._look_up(table, node, args, line) if args else table, node.kind)
        spread = torch.broadcast_tensors(*args)
        return self.library.cast(source(*(x.flatten() for x in spread)).view(spread[0].shape), node.kind)

    def _indices(self, name: str) -> Tensor:
        axis, device = INDICES.index(name), self.record.device
        if axis < 2 or not self.diagonal:
            return torch.arange(self.sizes[axis], device=device).view([-1 if n == axis else 1 for n in range(4)])
        distance = torch.arange(1 - self.sizes[3], self.sizes[2], device=device).view(1, 1, 1, -1)
        return (distance if name == "query" else -distance).clamp_min(0)

    def _look_up(self, table: Tensor, node: Node, args: list[Tensor], line: Line) -> Tensor:
        """Indexes a captured tensor with the traced indices `args`.

        A bare index such as `h` becomes a slice. All other indices are combined into one embedding lookup, because an
        embedding's gradient is deterministic.
        """
        names = [self.record.nodes[arg].op for arg in node.args]
        sliced = {
            axis: names.index(name)
            for axis, name in enumerate(INDICES)
            if name in names and len([x for x in args if x.shape[axis] > 1]) <= 1
        }
        shape, gathered = tuple(table.shape), [dim for dim in range(table.ndim) if dim not in sliced.values()]
        for axis, dim in sliced.items():
            if shape[dim] < self.sizes[axis]:
                size, name = self.sizes[axis], INDICES[axis]
                raise refusal(f"the {name} index runs to {size - 1}, past dimension {dim} of a tensor {shape}", line)
            table = table.narrow(dim, 0, self.sizes[axis])
        wide = [self.sizes[axis] if axis in sliced else 1 for axis in range(4)]
        table = table.permute(*gathered, *sliced.values())
        if not gathered:
            return table.reshape(wide)

        row = torch.zeros((1, 1, 1, 1), dtype=torch.int64, device=table.device)
        for dim in gathered:
            inside = (args[dim] >= -shape[dim]) & (args[dim] < shape[dim])
            problem = f"an index runs past dimension {dim} of a tensor {shape}: clamp it, even for hidden pairs"
            self.checks.require(inside, problem, line)
            row = row * shape[dim] + args[dim] % shape[dim]
        picked = F.embedding(row, table.reshape(-1, math.prod(wide))).view(*row.shape, *wide)
        return picked.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape([a * b for a, b in zip(row.shape, wide, strict=True)])
