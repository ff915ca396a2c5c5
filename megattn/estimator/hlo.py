"""Reads the text of a compiled XLA program, and counts the kernels and collectives that one run of it executes."""

from __future__ import annotations

import base64
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from megattn.core.groups import Grouped

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
GROUPED = "grouped matmul"  # the experts' kernel
CONTROL = ("while", "call", "conditional")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")


def array_bytes(shapes: str, hbm_only: bool = False) -> list[int]:
    """Returns the size of each array that the text names. A layout with `S(n)` marks an array that is not in HBM."""
    return [
        0 if hbm_only and "S(" in layout else int(bits or 8) * math.prod(int(n or 1) for n in sizes.split(",")) // 8
        for bits, sizes, layout in _ARRAY.findall(shapes)
    ]


class Instruction(NamedTuple):
    name: str
    shape: str
    op: str
    arguments: str  # what stands in the parentheses: the operands, a parameter's number or a constant's value
    operands: tuple[str, ...]
    attributes: str

    @property
    def dimensions(self) -> list[int]:
        return [int(size) for size in re.findall(r"\d+", self.shape.partition("[")[2].partition("]")[0])]

    @property
    def nbytes(self) -> int:
        return sum(array_bytes(self.shape))

    @property
    def kernel(self) -> str | None:
        """The name of the Pallas kernel that this calls. Only the kernel's own code keeps it through torch_xla."""
        if 'custom_call_target="tpu_custom_call"' not in self.attributes:
            return None
        code = b"".join(map(base64.b64decode, re.findall(r'"body": ?"(.*?)"', self.attributes)))
        found = re.search(rb"megattn_((?:gathered_)?(?:forward|backward))", code)
        return found[1].decode() if found else GROUPED if b"megablox" in code else self.name

    def grouped(self, scope: Computation) -> Grouped | None:
        """The sizes of the grouped matmul that this calls. Its last two operands are the ones that it multiplies."""
        if self.kernel != GROUPED:
            return None
        (rows, inputs), other, result = *(scope[name].dimensions for name in self.operands[-2:]), self.dimensions
        groups = other[0] if len(other) == 3 else result[0]
        return Grouped(rows, groups, inputs, result[-1], self.nbytes // math.prod(result), len(result) == 3)

    def attribute(self, key: str) -> str:
        """Returns the value of `key=value` or of `key={value}`, or "" if there is none."""
        found = re.search(rf"\b{key}=(?:%?([\w.>-]+)|\{{([^}}]*)\}})", self.attributes)
        return "" if found is None else found[1] or found[2]


Computation = dict[str, Instruction]  # in the order of the schedule


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for is_entry, name, lines in _COMPUTATION.findall(text):
            self.computations[name] = {
                each: Instruction(each, shape, op, arguments, tuple(re.findall(r"%([\w.-]+)", arguments)), attributes)
                for each, shape, op, arguments, attributes in _INSTRUCTION.findall(lines)
            }
            if is_entry:
                self.entry = self.computations[name]

    def callees(self, caller: Instruction) -> list[Computation]:
        """Returns what a fusion, a call, a loop or a conditional runs. A reduction's own function is left out."""
        keys = {
            "while": ("body",),
            "conditional": ("true_computation", "false_computation", "branch_computations"),
            "call": ("to_apply",),
            "call-start": ("to_apply",),
        }.get(caller.op, () if caller.op.endswith(("-done", "-update")) else ("calls",))
        return [self.computations[name] for key in keys for name in re.findall(r"[\w.-]+", caller.attribute(key))]

    def within(self, outer: Instruction, scope: Computation) -> Iterator[tuple[Instruction, Computation]]:
        """Yields an instruction and all that it runs, each with the computation that holds it."""
        yield outer, scope
        for callee in self.callees(outer):
            for inner in callee.values():
                yield from self.within(inner, callee)

    def trips(self, loop: Instruction) -> int:
        """Unless the compiler states the count, this takes the loop to count from 0 to a constant in its condition."""
        if loop.op != "while":
            return 1
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        condition = self.computations[loop.attribute("condition")]
        parts = (part for each in condition.values() for part, _ in self.within(each, condition))
        return max((int(x.arguments) for x in parts if x.op == "constant" and x.arguments.isdigit()), default=1)


class Kernel(NamedTuple):
    name: str
    operands: tuple[str, ...]  # the shapes of the floating-point operands, such as bf16[1,32,8192,128]


class Inventory(NamedTuple):
    kernels: Counter[Kernel]
    collectives: Counter[str]
    collective_bytes: Counter[str]


def take_inventory(hlo: str | Program) -> Inventory:
    """Counts the kernels and collectives in optimised HLO.

    Every branch of a conditional is counted, so the counts are upper bounds if the program has conditionals.
    """
    program = Program(hlo) if isinstance(hlo, str) else hlo
    inventory, chains = Inventory(Counter(), Counter(), Counter()), set[str]()
    for each, runs in _walk(program, program.entry, 1):
        # An asynchronous pair counts at its end, which has the result's shape.
        kind = "reduce-scatter" if is_reduce_scatter(each) else each.op.removesuffix("-done")
        if kind in COLLECTIVES:
            if chain := chain_of(each):
                if chain in chains:
                    continue
                chains.add(chain)
            inventory.collectives[kind] += runs
            inventory.collective_bytes[kind] += runs * each.nbytes
        elif name := each.kernel:
            layouts = re.search(r"operand_layout_constraints=\{(.*?\})\}", each.attributes)
            inventory.kernels[
                Kernel(name, tuple(re.findall(r"\bb?f\d+\[[\d,]*\]", layouts[1] if layouts else "")))
            ] += runs
    return inventory


def is_reduce_scatter(fusion: Instruction) -> bool:
    """The TPU compiler writes a reduce-scatter as a fusion of an all-reduce and a slice."""
    return fusion.attribute("calls").startswith("all-reduce-scatter")


def chain_of(collective: Instruction) -> str:
    """The TPU compiler can spread a collective over a chain of fusions. Returns their channel, if it has."""
    return collective.attribute("channel_id") if "chain_id" in collective.attributes else ""


def _walk(program: Program, computation: Computation, runs: int) -> Iterator[tuple[Instruction, int]]:
    for each in computation.values():
        yield each, runs
        for callee in [] if is_reduce_scatter(each) else program.callees(each):
            yield from _walk(program, callee, runs * program.trips(each))
