"""Runs the scalar half of a kernel's schedule as Python, so that branches, trip counts and DMAs match the chip's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from types import CodeType
from typing import Any

import numpy as np

from megattn.estimator.kernel.clock import Clock
from megattn.estimator.kernel.hlo import words
from megattn.estimator.kernel.report import BasicBlock, KernelEstimate
from megattn.hardware.chips import CoreRates

Bases = dict[str, int]  # maps each allocation to a made-up address, which is assigned at its first mention
_TEMPLATES = {
    "smov": "{0}",
    "pmov": "{0}",
    "scalar_select": "({1} if {0} else {2})",
    "scalar_lea": "({0}+{1})&M",
    "sadd": "({0}+{1})&M",
    "ssub": "({0}-{1})&M",
    "smul": "({0}*{1})&M",
    "smulhi": "({0}*{1})>>32",
    "sand": "{0}&{1}",
    "sor": "{0}|{1}",
    "sxor": "{0}^{1}",
    "snot": "{0}^M",
    "smin": "min({0},{1})&M",
    "smax": "max({0},{1})&M",
    "sshll": "({0}<<min({1},32))&M",
    "sshrl": "{0}>>{1}",
    "sshra": "({0}>>{1})&M",
    "srem": "{0}%{1}",
    "sdiv": "{0}//{1}",
    "spop": "{0}",
    "sclz": "32-({0}).bit_length()",
    "sld": "m[{0}]",
    "pneg": "not {0}",
    "por": "({0} or {1})",
    "pnand": "not({0} and {1})",
    "pand": "({0} and {1})",
    "eq": "{0}=={1}",
    "ne": "{0}!={1}",
    "lt": "{0}<{1}",
    "le": "{0}<={1}",
    "gt": "{0}>{1}",
    "ge": "{0}>={1}",
}
_SIGNED = ("scmp", "sshra", "smin", "smax")
_NO_EFFECT = ("sphi", "pphi", "int_to_ptr", "shalt")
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
_WORD = 0xFFFFFFFF


def translate(text: str, bases: Bases, cycle: int) -> tuple[str, str] | None:
    """Returns the instruction as the Python source of an assignment, split into (target, value).

    Returns None if the instruction can affect neither control flow nor a DMA. `cycle` counts from the start of the
    instruction's basic block.
    """
    parts = re.fullmatch(r"\s*(\S+) = (\S+)(.*)", text, re.S)
    if parts is None:
        raise ValueError(f"cannot read the instruction {text!r}")
    result, name, rest = parts.groups()
    op, register = name.split(".")[0], re.fullmatch(r"%[sp]\d+_([sp]\d+)", result)
    if op in _NO_EFFECT or not (register or op in ("sst", "sbr", "dma")):
        return None
    target = f"r['{register[1]}']" if register else "_"
    if op == "inlined_call_operand":
        index = re.findall(r"index: (\d+),", rest)[0]
        return target, f"operand({index},{name.endswith('<no')})"

    guard = re.search(r"\((!?)%p\d+_(p\d+)[^)]*\),?", rest)
    rest = re.sub(r"\[thread:[^\]]*\]", "", rest.replace(guard[0], "") if guard else rest)
    if op == "sbr":
        target, value = "r['pc']", re.findall(r"bundleno = (\d+)", rest)[0]
    elif op == "sst":
        address, source = rest.rsplit("]", 1)
        target, value = f"m[{_expression(address, bases)}]", _expression(source, bases)
    else:
        value = _operation(name, [_expression(arg, bases) for arg in rest.split(",") if arg.strip()], cycle)
    if guard:
        value = f"({value}) if {'not ' * len(guard[1])}r['{guard[2]}'] else {target}"
    return target, value


def _operation(name: str, args: list[str], cycle: int) -> str:
    if name == "dma.done.wait":
        return f"wait({cycle},{args[0]},{args[1]})"
    if re.fullmatch(r"dma\.(\w+_to_\w+|general)", name):
        return f"dma({cycle},'{name}',{','.join(args[:4])})"
    op, *qualifiers = name.split(".")
    key = qualifiers[0] if op == "scmp" else op
    if key not in _TEMPLATES or "f32" in name:
        return "None"
    if ".s32" in name and op in _SIGNED:
        args = [f"(({arg}^0x80000000)-0x80000000)" for arg in args]
    return _TEMPLATES[key].format(*args)


def _expression(text: str, bases: Bases) -> str:
    text = re.sub(r"smem:|[][$]|(?<=\d) \[#allocation\w+\]", "", text)
    text = re.sub(r"#(allocation\w+)", lambda found: str(bases.setdefault(found[1], (len(bases) + 1) << 20)), text)
    text = re.sub(r"%[sp]\d+_([sp]\d+)", r"r['\1']", text)
    return f"({text.strip()})"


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
    block, lines = BasicBlock(stop - start), []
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


def run(
    schedule: str, operands: Sequence[np.ndarray | None], layouts: Sequence[str], chip: CoreRates
) -> KernelEstimate:
    """Simulates one kernel's schedule, and returns its time and traffic.

    `operands` must hold the real value of every operand that reaches scalar memory. The others may be None.
    """
    program, core = parse(schedule), _Core(operands, layouts, chip)
    registers: dict[str, Any] = defaultdict(int)
    calls = {"operand": core.operand, "dma": core.dma, "wait": core.wait}
    scope = {"r": registers, "m": core.memory, "M": _WORD, "_": None, **calls}
    while registers["pc"] in program:
        block, code = program[registers["pc"]]
        registers["pc"] += block.cycles
        exec(code, scope)  # the code was translated from a schedule that this process's own compiler wrote
        core.clock.run(block)
    return core.clock.stop([block for block, _ in program.values()])


class _Core:
    """The simulated core's scalar memory, and its DMA instructions."""

    def __init__(self, operands: Sequence[np.ndarray | None], layouts: Sequence[str], chip: CoreRates) -> None:
        self.operands, self.layouts, self.chip, self.clock = operands, layouts, chip, Clock(chip)
        self.memory: dict[int, int] = defaultdict(int)

    def operand(self, index: int, by_value: bool) -> int | None:
        """Returns an operand as the kernel gets it: by value if it has one element, or else as a made-up address."""
        if not by_value:
            return index << 8 | 1
        return None if (value := self.operands[index]) is None else int(value.item()) & _WORD

    def dma(self, offset: int, kind: str, source: int, size: int, target: int, semaphore: int) -> None:
        if kind.endswith("to_smem"):
            index = source >> (8 if source & 1 else 12)  # some chips scale the pointer by 16
            if (value := self.operands[index]) is None:
                raise ValueError(f"operand {index} goes to scalar memory, so its value is needed: pass a real array")
            self.memory.update(enumerate(words(value, self.layouts[index]), target))
        self.clock.start(semaphore, size, size * self.chip.dma_unit * ("hbm" in kind or "general" in kind), offset)

    def wait(self, offset: int, semaphore: int, size: int) -> None:
        self.clock.wait(semaphore, size, offset)
