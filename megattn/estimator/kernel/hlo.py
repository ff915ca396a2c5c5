"""Parses optimised HLO text for its kernels, their operands' layouts, and the HBM traffic of the other ops."""

from __future__ import annotations

import re

import numpy as np

from megattn.estimator.hlo import array_bytes

_LARGEST_MATMUL = 1 << 22  # the largest result, in bytes, that a matmul outside the kernels may have
_MOVES_NOTHING = re.compile(r"parameter|constant|bitcast|custom-call|.*tuple.*|.*-start")
_NAME = re.compile(r"%[\w.-]+")


def kernel_calls(hlo: str) -> list[str]:
    return re.findall(r'%([\w.-]+) = .*custom_call_target="tpu_custom_call"', hlo)


def operand_layouts(hlo: str, kernel: str) -> list[str]:
    """Returns the memory layout of each operand of the kernel's custom call."""
    call = re.search(rf"%{re.escape(kernel)} = .*? custom-call\((.*?)\), custom_call_target", hlo)
    if call is None:
        raise ValueError(f"kernel {kernel} is not in the HLO")
    return [re.findall(rf"{re.escape(name)} = \S*?(\{{\S*\}})", hlo)[0] for name in _NAME.findall(call[1])]


def words(value: np.ndarray, layout: str) -> list[int]:
    """Returns the 32-bit words of `value` in the order that a row-major tiling such as `T(8,128)(4,1)` stores them."""
    value = np.atleast_1d(value)
    for text in re.findall(r"(?<!S)\(([\d,]+)\)", layout):
        tile = [int(size) for size in text.split(",")]
        value = value.reshape((1,) * (len(tile) - value.ndim) + value.shape)
        lead = value.ndim - len(tile)
        value = np.pad(value, [(0, 0)] * lead + [(0, -n % t) for n, t in zip(value.shape[lead:], tile, strict=True)])
        split = [size for n, t in zip(value.shape[lead:], tile, strict=True) for size in (n // t, t)]
        value = value.reshape(*value.shape[:lead], *split)
        value = value.transpose(*range(lead), *range(lead, value.ndim, 2), *range(lead + 1, value.ndim, 2))
    return np.frombuffer(value.tobytes(), np.uint32).tolist()


def traffic(hlo: str) -> int:
    """Returns the HBM bytes that the fusions and copies around the kernels move.

    Raises a ValueError for control flow and large matmuls, whose time cannot be judged from their traffic.
    """
    if re.search(r" (while|conditional)\(", hlo):
        raise ValueError("XLA control flow around the kernels cannot be estimated")
    if any(_bytes(shape) > _LARGEST_MATMUL for shape in re.findall(r"= (\S+) convolution\(", hlo)):
        raise ValueError("a large matmul outside the kernels cannot be estimated from its HBM traffic")
    entry = re.findall(r"(%[\w.-]+) = (\(.*?\}\)|\S+) ([\w-]+)\(([^)]*)\)", hlo[hlo.index("\nENTRY") :])
    shapes, total = {name: shape for name, shape, _, _ in entry}, 0
    for _, shape, op, operands in entry:
        if op.endswith("-done"):
            total += _bytes(shape)
        elif not _MOVES_NOTHING.fullmatch(op):
            total += _bytes(shape + "".join(shapes.get(name, "") for name in _NAME.findall(operands)), hbm_only=True)
    return total


def _bytes(shapes: str, hbm_only: bool = False) -> int:
    return sum(array_bytes(shapes, hbm_only))
