"""Prices each operation of a compiled program, and plays the TPU compiler's schedule through on one chip."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from megattn.core.groups import Grouped
from megattn.estimator.hlo import (
    COLLECTIVES,
    CONTROL,
    Computation,
    Instruction,
    Program,
    array_bytes,
    chain_of,
    is_reduce_scatter,
)
from megattn.hardware.chips import CHIPS, Slice

KINDS = ("matmuls", "kernels", "elementwise", "exposed_collectives")
Seconds = defaultdict[str, float]  # by kind
_HOP = 1e-6  # seconds for a message to reach a neighbour
_RING = 16  # An axis of this many chips is closed, and so sends in both directions.
FLOAT32_PASSES = 6  # of the bfloat16 matrix unit, for one exact float32 matmul
_SLICING, _UPDATING = ("slice", "dynamic-slice", "gather"), ("dynamic-update-slice", "scatter")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "custom-call", "partition-id", "opt-barrier"}


def add_to(spent: Seconds, more: Mapping[str, float], runs: int = 1) -> None:
    for kind, seconds in more.items():
        spent[kind] += runs * seconds


class Transfer(NamedTuple):
    seconds: float
    chain: str


class Costs:
    def __init__(self, program: Program, target: Slice) -> None:
        chip = CHIPS[target.chip]
        assert chip.rates is not None and chip.step is not None
        self.program, self._grid = program, target.grid
        self._peak, self._core, self._step = chip.flops, chip.rates, chip.step

    def roofline(self, flops: float, traffic: float) -> float:
        return max(flops / self._peak / self._step.matmul, traffic / self._core.hbm / self._step.streaming)

    def of_experts(self, problem: Grouped) -> float:
        flops, traffic = problem.most_work
        return self.roofline(flops * (FLOAT32_PASSES if problem.itemsize == 4 else 1), traffic)

    def compilers_own(self, op: Instruction) -> float | None:
        """Returns the TPU compiler's own estimate. It writes 0, or a huge number, where it has none."""
        cycles = int(found[1]) if (found := re.search(r'"estimated_cycles":"(\d+)"', op.attributes)) else 0
        return cycles / self._core.hz if 0 < cycles < 1 << 40 else None

    def copying(self, start: Instruction) -> float:
        """Returns the time of an asynchronous copy or slice, whose shape begins with its source and its result."""
        return min(array_bytes(start.shape)[:2]) / self._core.hbm

    def flops(self, op: Instruction, scope: Computation) -> float:
        return sum(
            _matmul_flops(*part) for part in self.program.within(op, scope) if part[0].op in ("dot", "convolution")
        )

    def traffic(self, op: Instruction, scope: Computation) -> float:
        """Returns the bytes that an operation of the TPU compiler's moves to and from HBM."""
        written, first = array_bytes(op.shape, hbm_only=True), 0
        if carried := re.search(r'"output_tuple_original_end":"(\d+)","operand_original_start":"(\d+)"', op.attributes):
            written, first = written[: int(carried[1]) + 1], int(carried[2])  # The rest belongs to a collective.
        total = sum(written)
        for part, own in self.program.within(op, scope):
            if part.op in _UPDATING and part.nbytes in written:  # It works in place, and a scatter also reads there.
                total += 2 * own[part.operands[-1]].nbytes if part.op == "scatter" else own[part.operands[1]].nbytes
                total -= part.nbytes
        for place, name in list(enumerate(op.operands))[first:]:
            if any(array_bytes(scope[name].shape, hbm_only=True)):
                total += self._bytes_read(op, place, scope)
        return total

    def transfer(self, op: Instruction, scope: Computation) -> Transfer | None:
        """Describes the collectives that an operation is, or holds."""
        parts = list(self.program.within(op, scope))
        found = [(part, own) for part, own in parts if part.op.removesuffix("-start") in COLLECTIVES]
        if not found:
            return None
        scatters = any(is_reduce_scatter(part) for part, _ in parts)
        seconds = sum(self.on_links(part, own, self.group_size(part), scatters) for part, own in found)
        return Transfer(seconds, chain_of(found[0][0]))

    def group_size(self, collective: Instruction) -> int:
        if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", collective.attributes):
            return len(listed[1].split(","))
        counted = re.search(r"replica_groups=\[\d+,(\d+)\]", collective.attributes)
        return int(counted[1]) if counted else math.prod(self._grid)

    def on_links(self, op: Instruction, scope: Computation, chips: int, scatters: bool = False) -> float:
        """A group of chips that spans several axes of the slice sends along all of them at once."""
        kind, given = op.op.removesuffix("-start"), sum(scope[name].nbytes for name in op.operands)
        if kind == "collective-permute":
            return _HOP + given / self._step.link
        if chips == 1:
            return 0.0
        square = [min(math.sqrt(chips), _RING - 1)] * 2
        axes = self._grid if chips == math.prod(self._grid) else [chips] if chips <= max(self._grid) else square
        copies = {"all-gather": chips, "all-reduce": 1 if scatters else 2, "all-to-all": max(axes) / 2}.get(kind, 1)
        links = sum(2 if size == _RING else 1 for size in axes if size > 1)
        return _HOP * sum(axes) + given * copies * (1 - 1 / chips) / (links * self._step.link)

    def _bytes_read(self, user: Instruction, place: int, scope: Computation) -> int:
        whole = scope[user.operands[place]].nbytes
        if user.op == "fusion":
            (inside,) = self.program.callees(user)
            parameter = next(x for x in inside.values() if x.op == "parameter" and x.arguments == str(place))
            return min(whole, self._bytes_used(parameter.name, inside))
        if place == 0 and user.op in _SLICING + _UPDATING:
            return min(whole, user.nbytes) if user.op in _SLICING else 0
        return whole

    def _bytes_used(self, name: str, scope: Computation) -> int:
        return sum(
            (self._bytes_used(user.name, scope) or user.nbytes)
            if user.op == "bitcast"
            else self._bytes_read(user, user.operands.index(name), scope)
            for user in scope.values()
            if name in user.operands
        )


def _matmul_flops(op: Instruction, scope: Computation) -> float:
    left, right = (scope[name] for name in op.operands[:2])
    if op.op == "dot":
        summed = math.prod(left.dimensions[int(n)] for n in re.findall(r"\d+", op.attribute("lhs_contracting_dims")))
    else:  # The TPU compiler writes a matmul as a convolution. It sums the window's axes whose result has size 1.
        labels = re.split(r"_|->", op.attribute("dim_labels"))
        of_left, of_right, result = (
            dict(zip(x, y.dimensions, strict=True)) for x, y in zip(labels, (left, right, op), strict=True)
        )
        windows = [min(of_left[axis], of_right[axis]) for axis in of_right if axis.isdigit() and result[axis] == 1]
        summed = of_right["i"] * math.prod(windows)
    passes = FLOAT32_PASSES if left.shape.startswith("f32") and "highest" in op.attribute("operand_precision") else 1
    return 2.0 * passes * summed * math.prod(op.dimensions)


class Replay:
    """`kernels` gives the seconds of one call of each kernel."""

    def __init__(self, costs: Costs, kernels: Mapping[str, float]) -> None:
        self.costs, self.program, self.kernels = costs, costs.program, kernels

    def run(self, scope: Computation) -> Seconds:
        spent: Seconds = defaultdict(float)
        busy = {"elementwise": 0.0, "exposed_collectives": 0.0}  # until when the DMA queue and the links are
        arrivals: dict[str, tuple[str, float]] = {}
        unsent: Seconds = defaultdict(float)  # by chain. A chain advances only during the fusions that belong to it.
        for op in scope.values():
            now = sum(spent.values())
            queued = max(busy["exposed_collectives"] - now, 0)
            if op.op in CONTROL:
                add_to(spent, self._slowest_branch(op), self.program.trips(op))
            elif problem := op.grouped(scope):
                spent["matmuls"] += self.costs.of_experts(problem)
            elif kernel := op.kernel:
                spent["kernels"] += self.kernels[kernel]
            elif op.op.endswith("-update"):
                arrivals[op.name] = arrivals.get(op.operands[0], ("elementwise", 0))
            elif op.op.endswith("-done"):
                kind, arrival = arrivals.get(op.operands[0], ("elementwise", 0))
                spent[kind] += max(arrival - now, 0)
            elif op.op not in _FREE:
                transfer = self.costs.transfer(op, scope)
                if op.op.endswith("-start"):
                    kind = "exposed_collectives" if transfer else "elementwise"
                    busy[kind] = max(busy[kind], now) + (transfer.seconds if transfer else self.costs.copying(op))
                    arrivals[op.name] = kind, busy[kind]
                elif transfer and transfer.chain and "-start" in op.name:
                    unsent[transfer.chain] = transfer.seconds
                elif transfer and transfer.chain and "-done" in op.name:
                    left = unsent.pop(transfer.chain, 0)
                    spent["exposed_collectives"] += queued + left if left > 0 else 0
                else:
                    flops, seconds = self.costs.flops(op, scope), 0.0
                    if flops or transfer is None or transfer.chain:
                        seconds = self.costs.compilers_own(op) or self.costs.roofline(
                            flops, self.costs.traffic(op, scope)
                        )
                        spent["matmuls" if flops else "elementwise"] += seconds
                    if transfer and transfer.chain:
                        unsent[transfer.chain] -= max(seconds - queued, 0)
                    elif transfer:
                        spent["exposed_collectives"] += max(queued - seconds, 0) + transfer.seconds
        return spent

    def _slowest_branch(self, op: Instruction) -> Seconds:
        return max(map(self.run, self.program.callees(op)), key=lambda spent: sum(spent.values()))
