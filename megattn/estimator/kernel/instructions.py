"""Turns a laid-out kernel into basic blocks of the instructions that each unit of the core would issue."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jax.extend.mlir import ir

from megattn.estimator.kernel.mosaic import Node, Region, UnknownOperation


def _named(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


# These only give a value another type, or bundle registers.
_RENAMING = _named("tpu", "bitcast_vreg bitcast erase_memref_layout assume_multiple reinterpret_cast roll_vectors")
_RENAMING |= {"arith.index_cast", "arith.bitcast"}
# These take one slot of the vector unit, or of the scalar one.
_SIMPLE = _named("arith", "addf subf mulf negf maximumf minimumf cmpf select sitofp fptosi extui extsi trunci")
_SIMPLE |= _named("arith", "addi subi muli andi ori xori maxsi minsi cmpi shli shrsi shrui")
_SIMPLE |= _named("math", "absf absi floor ceil roundeven") | {"vector.broadcast"}
_SIMPLE |= _named("tpu", "iota create_mask create_subelement_mask pack_subelements pack_vmsk fptosi sitofp")
_SCALAR = _named("arith", "divsi remsi") | {"memref.load"}
_SCALAR |= _named("tpu", "memref_slice memref_squeeze internal_scratch enqueue_dma wait_dma2")
# The transcendental unit's operations, with the slots of the vector unit that each takes besides.
_TRANSCENDENTAL = {"math.exp2": 1, "math.tanh": 1, "math.rsqrt": 1, "tpu.reciprocal": 1, "math.powf": 3}
_TRANSCENDENTAL |= dict.fromkeys(("math.exp", "math.log", "math.sqrt", "arith.divf"), 2)
# These move data within a register, along the axis that this attribute names. Lanes need the cross-lane unit.
_MOVES = {"tpu.gather": "dimension", "tpu.rotate": "dimension", "tpu.dynamic_rotate": "dimension"}
_MOVES |= {"tpu.dynamic_gather": "dimensions", "tpu.all_reduce": "dim"}
_SUBLANE_REDUCTION = 6  # three rotations and three additions
_ROWS_PER_LATCH, _FLOAT32_PASSES = 256, 6


@dataclass(slots=True, eq=False)
class Instruction:
    """`count` is in slots of the unit, or for "mxu" and "latch" in rows. A "result" only names a unit's output."""

    unit: str
    count: int
    inputs: list[Instruction]
    block: int
    is_live: bool = False
    is_unpacking: bool = False


Registers = list[Instruction | None]  # None is a constant, or a value that a loop or a branch hands over


class Blocks:
    """Cuts a function wherever a region begins or ends, since the compiler overlaps no work across a branch.

    Attributes:
        instructions: Those of each block whose results are used.
        first: The block with which each region begins, by the region's id.
        after: The block that follows each loop and branch, by the node's id.
    """

    def __init__(self, function: Node) -> None:
        self.instructions: list[list[Instruction]] = []
        self.first, self.after = dict[int, int](), dict[int, int]()
        self._values: dict[int, Registers] = defaultdict(list)
        self._stores: dict[tuple[int, ...], Instruction] = {}  # A load waits only for a store to the very same place.
        self._region(function.regions[0])
        for block in reversed(self.instructions):
            for instruction in reversed(block):
                for source in instruction.inputs if instruction.is_live else ():
                    source.is_live = True
        self.instructions = [[x for x in block if x.is_live] for block in self.instructions]

    def _begin(self) -> int:
        self.instructions.append([])
        self._stores = {}
        return len(self.instructions) - 1

    def _add(self, unit: str, count: int, inputs: Any, is_live: bool = False) -> Instruction:
        made = Instruction(unit, count, [x for x in inputs if x], len(self.instructions) - 1, is_live)
        self.instructions[-1].append(made)
        return made

    def _region(self, region: Region) -> None:
        self.first[id(region)] = self._begin()
        self._values.update({value: [None] for value in region.arguments})
        for node in region.nodes:
            inputs = [x for value in node.inputs for x in self._values[value]]
            if node.name in ("scf.yield", "func.return"):
                self._add("result", 0, inputs, is_live=True)
            elif node.name in ("scf.for", "scf.if"):
                self._add("scalar", 1, inputs, is_live=True)
                for inner in node.regions:
                    self._region(inner)
                self.after[id(node)] = self._begin()
                self._values.update({value: [None] for value in node.outputs})
            elif node.name == "tpu.unroll_vectors":
                self._values.update(zip(node.outputs, ([x] for x in inputs), strict=False))
            else:
                self._values.update(dict.fromkeys(node.outputs, self._results(node, inputs)))

    def _results(self, node: Node, inputs: Registers) -> Registers:
        name, add = node.name, self._add
        if name == "arith.constant":
            return [None]
        if name in _RENAMING:
            return inputs
        if name in ("tpu.store", "tpu.shuffled_store"):
            self._stores[_place(node)] = add("store", 1, inputs, is_live=True)
            return []
        if not (node.outputs and isinstance(node.op.results[0].type, ir.VectorType)):
            if name not in _SIMPLE | _SCALAR:
                raise UnknownOperation(node)
            return [add("scalar", 1, inputs, is_live=not node.outputs)]
        if name in ("tpu.load", "tpu.shuffled_load", "vector.transfer_read"):
            return [add("load", 1, [*inputs, self._stores.get(_place(node))])]
        if name == "tpu.matmul":
            return self._matmul(node)
        if name == "tpu.transpose":  # Padding may give it more registers than it takes.
            return [add("result", 0, [add("xlu", 1, [x]) for x in inputs])] * _registers(node.op.results[0].type)
        if name == "tpu.unpack_subelements":
            (made := add("valu", 1, inputs)).is_unpacking = True
            return [made]
        if name == "tpu.pack_subelements" and all(x and x.is_unpacking for x in inputs):
            return [add("result", 0, [y for x in inputs if x for y in x.inputs])]  # It only regroups packed rows.
        if name in _SIMPLE:
            return [add("valu", 1, inputs)]
        if name in _TRANSCENDENTAL:
            return [add("eup", 1, [add("valu", _TRANSCENDENTAL[name], inputs)])]
        if name == "tpu.broadcast_in_sublanes" or (name in _MOVES and _is_along_lanes(node)):
            return [add("xlu", 1, inputs)]
        if name in _MOVES:
            return [add("valu", _SUBLANE_REDUCTION if name == "tpu.all_reduce" else 1, inputs)]
        raise UnknownOperation(node)

    def _matmul(self, node: Node) -> Registers:
        """A matrix unit latches the right side, and takes the left one a register at a time."""
        left, right, sums = (self._values[value] for value in node.inputs)
        kind = node.op.operands[0].type
        rows, step = kind.shape[0], 256 // kind.element_type.width
        passes = (
            _FLOAT32_PASSES
            if "precision" in node.op.attributes and "fp32" in str(node.op.attributes["precision"])
            else 1
        )
        across, products = len(left) // math.ceil(rows / step), list[Instruction]()
        for index, row in enumerate(range(0, rows, step)):
            if row % _ROWS_PER_LATCH == 0:
                latch = self._add("latch", min(rows - row, _ROWS_PER_LATCH), right)
            product = self._add("mxu", step * passes, [latch, *left[index * across : (index + 1) * across]])
            products += [product] * (len(sums) * step // rows)
        pairs = zip(products, sums, strict=False)
        return [self._add("valu", 1, [x, total]) if total else self._add("result", 0, [x]) for x, total in pairs]


def _place(node: Node) -> tuple[int, ...]:
    """Returns the memref and the indices of a load or a store."""
    first = int(node.name.endswith("store"))
    return tuple(node.inputs[first : first + 1 + node.op.operands[first].type.rank])


def _registers(vector: Any) -> int:
    *lead, rows, lanes = vector.shape
    return int(math.prod(lead) * math.ceil(rows * vector.element_type.width / 256) * math.ceil(lanes / 128))


def _is_along_lanes(node: Node) -> bool:
    axis = node.op.attributes[_MOVES[node.name]]
    return 1 in ([axis.value] if isinstance(axis, ir.IntegerAttr) else list(axis))
