"""Translates one scalar instruction of a schedule into Python.

The generated Python reads and writes `r` (registers) and `m` (scalar memory), truncates to 32 bits with the mask `M`,
and calls `operand`, `dma` and `wait`. The `machine` module provides all of these. An unknown instruction evaluates to
None, so any arithmetic or ordering comparison that uses its result raises an error.
"""

from __future__ import annotations

import re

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
