"""Counts the kernels and collectives that one run of a compiled program executes, loops included."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from megattn.estimator.hlo import COLLECTIVES, Computation, Instruction, Program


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
