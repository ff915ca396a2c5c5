"""What a compiled program says about its kernels' operands, and about the HBM traffic of its other ops."""

from __future__ import annotations

import re

import numpy as np

from megattn.estimator.hlo import Program, array_bytes

_LARGEST_MATMUL = 1 << 22  # the largest result, in bytes, that a matmul outside the kernels may have
_MOVES_NOTHING = re.compile(r"parameter|constant|bitcast|custom-call|.*tuple.*|.*-start")


def kernel_layouts(program: Program) -> dict[str, list[str]]:
    """Returns the memory layout of each operand, for each call of a kernel by its name."""
    calls = [each for each in program.entry.values() if each.kernel is not None]
    return {x.name: [re.findall(r"\{\S*\}", program.entry[name].shape)[0] for name in x.operands] for x in calls}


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


def traffic(program: Program) -> int:
    """Returns the HBM bytes that the fusions and copies around the kernels move.

    Raises a ValueError for control flow and large matmuls, whose time cannot be judged from their traffic.
    """
    for each in (each for computation in program.computations.values() for each in computation.values()):
        if each.op in ("while", "conditional"):
            raise ValueError("XLA control flow around the kernels cannot be estimated")
        if each.op == "convolution" and each.nbytes > _LARGEST_MATMUL:
            raise ValueError("a large matmul outside the kernels cannot be estimated from its HBM traffic")
    total, entry = 0, program.entry
    for each in entry.values():
        if each.op.endswith("-done"):
            total += each.nbytes
        elif not _MOVES_NOTHING.fullmatch(each.op):
            shapes = each.shape + "".join(entry[name].shape for name in each.operands if name in entry)
            total += sum(array_bytes(shapes, hbm_only=True))
    return total
