"""Runs the layout passes that jaxlib 0.7 contains on a kernel, and reads the result.

They are the first half of the TPU compiler. They give every value its vector registers, and refuse an operation that
the chip lacks. They neither schedule the result nor check that it fits VMEM.
"""

from __future__ import annotations

import base64
import functools
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.passmanager import PassManager

from megattn.hardware.chips import LANES, Chip
from megattn.pallas import export, jax_compat


class Node(NamedTuple):
    """An operation. Values are numbers, which are unique in a kernel."""

    name: str
    inputs: list[int]
    outputs: list[int]
    regions: list[Region]
    op: Any  # MLIR's own, for the types and the attributes


class Region(NamedTuple):
    arguments: list[int]
    nodes: list[Node]


class UnknownOperation(ValueError):
    def __init__(self, node: Node) -> None:
        super().__init__(f"the estimator has no price for Mosaic's {node.name}: only the TPU compiler can estimate it")


@functools.cache
def has_passes() -> bool:
    """Later releases of jaxlib leave them to libtpu."""
    with jax_compat.mosaic_context():
        try:
            PassManager.parse("builtin.module(func.func(tpu-apply-vector-layout))")
        except ValueError:
            return False
    return True


def laid_out(chip: Chip, equation: Any) -> Any:
    """Returns the MLIR module of a pallas_call, in which every vector is one register."""
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    lowered = export.lower(functools.partial(equation.primitive.bind, **equation.params), shapes, "tpu")
    (payload,) = re.findall(r"\\22body\\22: \\22(.*?)\\22", lowered.as_text())
    generation = f"hardware-generation={chip.generation}"
    target = f"{generation} sublane-count=8 lane-count={LANES}"
    sides = f"mxu-contracting-size={chip.mxu} mxu-noncontracting-size={chip.mxu} max-sublanes-in-scratch=72"
    passes = [
        *(f"tpu-infer-memref-layout{{{target}}}", "canonicalize", "cse", f"tpu-canonicalize-mosaic{{{generation}}}"),
        *(f"tpu-infer-vector-layout{{{target}}}", f"tpu-relayout-insertion{{{target}}}"),
        *(f"tpu-apply-vector-layout{{{target} {sides}}}", "canonicalize", "cse"),
    ]
    with jax_compat.mosaic_context():
        module = ir.Module.parse(base64.b64decode(payload))
        pipeline = f"builtin.module(mosaic-serde{{serialize=false}},func.func({','.join(passes)}))"
        PassManager.parse(pipeline).run(module.operation)
    return module


def functions(module: Any) -> dict[str, Node]:
    """Returns the kernel's body, as `main`, and its index maps."""
    numbers: dict[Any, int] = defaultdict(lambda: len(numbers))

    def read(op: Any) -> Node:
        regions = [
            Region([numbers[x] for x in block.arguments], [read(each.operation) for each in block.operations])
            for region in op.regions
            for block in region.blocks
        ]
        return Node(op.name, [numbers[x] for x in op.operands], [numbers[x] for x in op.results], regions, op)

    return {op.attributes["sym_name"].value: read(op.operation) for op in module.body.operations}


def space_of(memref: Any) -> str:
    """Returns "vmem", "smem", "semaphore_mem", or "any" or "hbm" for an array that stays in HBM."""
    return str(memref.memory_space).partition("<")[2].rstrip(">")


def bytes_of(memref: Any) -> int:
    """Counts the padding to whole tiles, if the type still has its layout."""
    if not memref.has_static_shape:
        raise ValueError(f"the estimator cannot price a transfer whose size is known only at run time: {memref}")
    tile = [int(n) for n in "".join(re.findall(r"tiled<\(([\d,]+)\)", str(memref))).split(",") if n]
    sizes = zip(memref.shape, [1] * (memref.rank - len(tile)) + tile, strict=True)
    return int(math.prod(size + -size % unit for size, unit in sizes) * memref.element_type.width // 8)
