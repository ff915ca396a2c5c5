"""Cuts a kernel's schedule into basic blocks, and compiles each block's scalar code to Python.

A schedule is a list of bundles. A bundle is the group of instructions that issue in the same cycle.
"""

from __future__ import annotations

import re
from itertools import pairwise
from types import CodeType

from megattn.estimator.kernel.instructions import Bases, translate
from megattn.estimator.kernel.report import BasicBlock

_DELAY_SLOTS = 4  # the number of bundles that still issue after a branch
_UNITS = [  # the first pattern that matches names an instruction's unit, and "" means that it uses none
    ("mxu", re.compile(r"vmatmul")),
    ("", re.compile(r"vmat|vpop|vsync|vnop|vdelay|vtrace|vset|vphi|vdwg")),
    ("load", re.compile(r"vld")),
    ("store", re.compile(r"vst(?!v)")),
    ("eup", re.compile(r"vpow2|vtanh|vrcp|vlog2|vrsqrt|vsig|verf")),
    ("xlu", re.compile(r"v\w+\.xlane|vxpose|vrot\.lane|vperm|vbcast\.lane")),
    ("valu", re.compile(r"v")),
]


def parse(schedule: str) -> dict[int, tuple[BasicBlock, CodeType]]:
    """Returns each basic block with its compiled scalar code, keyed by the block's first address."""
    bundles = _bundles(schedule)
    cuts = {0, max(bundles) + 1}
    for address, bundle in bundles.items():
        for target in re.findall(r"bundleno = (\d+)", bundle):
            cuts |= {int(target), address + _DELAY_SLOTS + 1}
    bases: Bases = {}
    return {start: _block(bundles, start, stop, bases) for start, stop in pairwise(sorted(cuts))}


def _bundles(schedule: str) -> dict[int, str]:
    # The chip pushes a remainder or a quotient to a queue and pops it later. We give the entry its own register.
    text = re.sub(r"%(\d+) = sdivrem(\.u32[^;}]*kRem)", r"%s0_s9\1 = srem\2", schedule)
    text = re.sub(r"%(\d+) = sdivrem\.u32", r"%s0_s9\1 = sdiv.u32", text)
    if unread := re.search(r"= sdivrem[^;}]*", text):  # Its result would read as 0, and loops would seem shorter.
        raise ValueError(f"cannot read the division {unread[0]!r}")
    text = re.sub(r"(spop\.drf[^;}]*?)%(\d+)", r"\1%s0_s9\2", text)
    # The epilogue asserts that the kernel's own semaphores are back at zero. `machine.run` checks that itself, so we
    # make those reads return 0.
    for read in re.findall(r"%(\d+) = vsyncmov", text):
        text = re.sub(rf"vpop\.sfrf %{read}\b", "smov 0", text)
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.S)
    return {int(address, 0): bundle for address, bundle in re.findall(r"^ *(0x\w+|0) [^{\n]*\{(.*)\}", text, re.M)}


def _block(bundles: dict[int, str], start: int, stop: int, bases: Bases) -> tuple[BasicBlock, CodeType]:
    block, lines = BasicBlock(start, stop - start), []
    for cycle in range(block.cycles):
        assignments = []
        for instruction in filter(str.strip, bundles.get(start + cycle, "").split(";;")):
            if not _count(instruction, block) and (assignment := translate(instruction, bases, cycle)):
                # An operand is in its register from the start, so a write in the same bundle must replace it.
                if "inlined_call_operand" in instruction:
                    lines.append("=".join(assignment))
                else:
                    assignments.append(assignment)
        if assignments:  # a bundle reads all its operands before it writes any
            targets, values = (",".join(f"({x})" for x in side) for side in zip(*assignments, strict=True))
            lines.append(f"{targets}={values}")
    return block, compile("\n".join(lines), f"<bundles {start:#x}>", "exec")


def _count(instruction: str, block: BasicBlock) -> str:
    """Adds the instruction to the load on its vector unit, and returns that unit."""
    name = instruction.split(" = ")[1].split()[0]
    unit = next((unit for unit, pattern in _UNITS if pattern.match(name)), "")
    block.ops[unit] += 2 if unit == "mxu" and "bf16" in name else 1
    block.ops["spill"] += unit == "store" and "_spill" in instruction
    return unit
