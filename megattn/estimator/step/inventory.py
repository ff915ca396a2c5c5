"""Counts the kernels and collectives that one run of a compiled program executes, loops included."""

from __future__ import annotations

import base64
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
_CALLEE = re.compile(r"\b(?:calls|body|to_apply|true_computation|false_computation)=%([\w.-]+)")
_SHAPE = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Kernel(NamedTuple):
    name: str
    operands: tuple[str, ...]  # the shapes of the floating-point operands, such as bf16[1,32,8192,128]


class Inventory(NamedTuple):
    kernels: Counter[Kernel]
    collectives: Counter[str]
    collective_bytes: Counter[str]


class _Instruction(NamedTuple):
    name: str
    shape: str
    op: str
    rest: str
    runs: int


def take_inventory(hlo: str) -> Inventory:
    """Counts the kernels and collectives in the text of optimised HLO.

    Every branch of a conditional is counted, so the counts are upper bounds if the program has conditionals.
    """
    found = list(_COMPUTATION.finditer(hlo))
    bodies, entry = {match[2]: match[3] for match in found}, next(match[2] for match in found if match[1])
    inventory, channels = Inventory(Counter(), Counter(), Counter()), set[str]()
    for each in _walk(bodies, entry, 1):
        kind = each.op.removesuffix("-done")  # count an asynchronous pair at its end, which has the result's shape
        if "calls=%all-reduce-scatter" in each.rest:  # this is the TPU's form of reduce-scatter; `_walk` skips its body
            kind = "reduce-scatter"
        if kind in _COLLECTIVES:
            # The TPU compiler spreads one collective over several fusions that share a channel id. Count it only once.
            channel = re.search(r"channel_id=(\d+)", each.rest) if "chain_id" in each.rest else None
            if channel and channel[1] in channels:
                continue
            channels.add(channel[1] if channel else "")
            inventory.collectives[kind] += each.runs
            inventory.collective_bytes[kind] += each.runs * _bytes(each.shape)
        elif 'custom_call_target="tpu_custom_call"' in each.rest:
            inventory.kernels[_kernel(each)] += each.runs
    return inventory


def _walk(bodies: dict[str, str], name: str, runs: int) -> Iterator[_Instruction]:
    for match in _INSTRUCTION.finditer(bodies[name]):
        each = _Instruction(match[1], match[2], match[3], match[4], runs)
        yield each
        branches = re.search(r"branch_computations=\{(.*?)\}", each.rest)
        for callee in _CALLEE.findall(each.rest) + (re.findall(r"%([\w.-]+)", branches[1]) if branches else []):
            if not callee.startswith("all-reduce-scatter"):
                yield from _walk(bodies, callee, runs * (_trips(bodies, each.rest) if each.op == "while" else 1))


def _trips(bodies: dict[str, str], loop: str) -> int:
    """Returns a while loop's trip count, assuming that the loop counts from 0 up to a constant in its condition."""
    (condition,) = re.findall(r"condition=%([\w.-]+)", loop)
    return max(map(int, re.findall(r" = [su]\d+\[\]\S* constant\((\d+)\)", bodies[condition])), default=1)


def _kernel(call: _Instruction) -> Kernel:
    constraints = re.search(r"operand_layout_constraints=\{(.*?\})\}", call.rest)
    shapes = [match[0] for match in _SHAPE.finditer(constraints[1] if constraints else "") if "f" in match[1]]
    # The instruction loses its name on the way through torch_xla, so we look for the name in the kernel's own code.
    (body,) = re.findall(r'"body":"(.*?)"', call.rest)
    name = re.search(rb"megattn_((?:gathered_)?(?:forward|backward))", base64.b64decode(body))
    return Kernel(name[1].decode() if name else call.name, tuple(shapes))


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) // 8
        for _, bits, sizes in _SHAPE.findall(shapes)
    )
