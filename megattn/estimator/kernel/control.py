"""Runs the scalar half of a laid-out kernel over its grid, so that branches, trip counts and DMAs match the chip's."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from megattn.estimator.kernel import mosaic
from megattn.estimator.kernel.clock import Clock
from megattn.estimator.kernel.instructions import Blocks
from megattn.estimator.kernel.mosaic import Node, Region, UnknownOperation
from megattn.estimator.kernel.operands import Operands
from megattn.estimator.kernel.pipeline import schedule
from megattn.estimator.kernel.report import BasicBlock, KernelEstimate
from megattn.hardware.chips import Chip

_GRID_STEP = 300  # cycles, in which the pipeline computes its indices and starts its DMAs
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)  # in MLIR's order
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": lambda x, y: int(x / y),
    "arith.remsi": lambda x, y: int(math.fmod(x, y)),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.maxsi": max,
    "arith.minsi": min,
    "arith.select": lambda condition, x, y: x if condition else y,
    **dict.fromkeys(("arith.extui", "arith.index_cast", "tpu.assume_multiple"), int),
    **dict.fromkeys(("tpu.erase_memref_layout", "tpu.reinterpret_cast"), lambda x: x),
    "memref.load": lambda table, *index: table.item(*index),
}


class _Run(NamedTuple):
    clock: Clock
    blocks: list[BasicBlock]
    values: dict[int, Any]


Step = Callable[[_Run], None]


class _Window(NamedTuple):
    """An operand that the grid moves between HBM and the core, one block at a time."""

    place: int  # among the kernel's operands and results
    index_map: Callable[[_Run, Sequence[Any]], list[Any]]
    shape: list[int]
    nbytes: int
    buffers: int


class Kernel:
    """A kernel that was laid out and scheduled once, and can run on many tables."""

    def __init__(self, chip: Chip, module: Any) -> None:
        assert chip.rates is not None
        self._rates, functions = chip.rates, mosaic.functions(module)
        main, blocks = functions["main"], Blocks(functions["main"])
        self._blocks = [schedule(each, chip) for each in blocks.instructions]
        self._body, attributes = _Scalars(main, blocks), main.op.attributes
        self._grid = list(attributes["iteration_bounds"]) if "iteration_bounds" in attributes else []
        self._tables = attributes["scalar_prefetch"].value
        types = [x.type for x in main.op.regions[0].blocks[0].arguments][len(self._grid) :]
        self._spaces, self._shapes = list(map(mosaic.space_of, types)), [x.shape for x in types]
        self._windows = [
            _Window(
                place,
                _Scalars(functions[settings["transform_indices"].value]),
                list(settings["window_bounds"]),
                mosaic.bytes_of(types[place]),
                1 if "synchronous" in str(settings) else 2,
            )
            for place, settings in enumerate(attributes["window_params"] if self._grid else (), self._tables)
            if self._spaces[place] in ("vmem", "smem")
        ]

    def run(self, operands: Operands) -> KernelEstimate:
        """`operands` must hold the value of each operand that reaches scalar memory. The others may be None."""
        operands = list(operands)
        grid = [size if size >= 0 else _known(operands.pop(0), 0).item() for size in self._grid]  # Those come first.
        run = _Run(Clock(self._rates), [dataclasses.replace(block) for block in self._blocks], {})
        refs: list[Any] = [None] * len(self._spaces)
        for place, space in enumerate(self._spaces):
            if space == "smem" and place < len(operands):
                refs[place] = _known(operands[place], place)
            elif space == "semaphore_mem":  # Each semaphore gets a number of its own.
                refs[place] = np.arange(math.prod(self._shapes[place])).reshape(self._shapes[place]) + (place << 16)
        steps, tables = list(itertools.product(*map(range, grid))), refs[: self._tables]
        indices = {x.place: [x.index_map(run, (*step, *tables)) for step in steps] for x in self._windows}
        inputs = [x for x in self._windows if x.place < len(operands)]
        outputs = self._windows[len(inputs) :]

        def changing(windows: list[_Window], step: int) -> list[_Window]:
            return [
                x for x in windows if step in (0, len(steps)) or indices[x.place][step] != indices[x.place][step - 1]
            ]

        def start(windows: list[_Window]) -> None:
            for x in windows:
                run.clock.start(("window", x.place), x.nbytes, x.nbytes)

        for number, step in enumerate(steps):
            arriving = changing(inputs, number)
            start([x for x in arriving if number == 0 or x.buffers == 1])
            start([x for x in changing(inputs, number + 1) if x.buffers == 2 and number + 1 < len(steps)])
            full = [x for x in changing(outputs, number) if run.clock.under_way(("window", x.place)) == x.buffers]
            for x in arriving + full:
                run.clock.wait(("window", x.place), x.nbytes)
                if self._spaces[x.place] == "smem" and (whole := operands[x.place]) is not None:
                    cuts = zip(indices[x.place][number], x.shape, strict=True)
                    refs[x.place] = whole[tuple(slice(n * size, (n + 1) * size) for n, size in cuts)]
            run.clock.issued += _GRID_STEP
            self._body(run, (*step, *refs))
            start(changing(outputs, number + 1))
        for x in outputs:
            run.clock.wait(("window", x.place), x.nbytes * run.clock.under_way(("window", x.place)))
        return run.clock.stop(run.blocks)


class _Unknown(NamedTuple):
    place: int

    def item(self, *index: int) -> None:
        raise ValueError(f"operand {self.place} goes to scalar memory, so its value is needed: pass a real array")


def _known(value: np.ndarray | None, place: int) -> Any:
    return _Unknown(place) if value is None else value


class _Scalars:
    """A function, cut down to its control flow, its DMAs and what those depend on."""

    def __init__(self, function: Node, blocks: Blocks | None = None) -> None:
        self._blocks, self._region = blocks, function.regions[0]
        self._results = self._region.nodes[-1].inputs
        self._needed, self._constants = set(self._results), dict[int, Any]()
        self._steps = self._compile(self._region)

    def __call__(self, run: _Run, arguments: Sequence[Any]) -> list[Any]:
        run.values.update(self._constants)
        run.values.update(zip(self._region.arguments, arguments, strict=True))
        for step in self._steps:
            step(run)
        return [run.values[x] for x in self._results]

    def _compile(self, region: Region) -> list[Step]:
        """Goes backwards, so that it knows which values are needed by the time it meets their operations."""
        steps: list[Step] = []
        for node in reversed(region.nodes):
            if node.regions:
                steps += [*self._visit(node, "after"), self._control(node)]
            elif node.name in ("tpu.enqueue_dma", "tpu.wait_dma2"):
                steps.append(self._transfer(node))
            elif node.name == "arith.constant" and node.outputs[0] in self._needed:
                self._constants[node.outputs[0]] = node.op.attributes["value"].value
            elif not self._needed.isdisjoint(node.outputs):
                steps.append(self._compute(node))
        return self._visit(region, "first") + steps[::-1]

    def _visit(self, owner: Node | Region, table: str) -> list[Step]:
        if self._blocks is None:
            return []
        number = getattr(self._blocks, table)[id(owner)]
        return [lambda run: run.clock.run(run.blocks[number])]

    def _compute(self, node: Node) -> Step:
        function, inputs, (output,) = _function_of(node), node.inputs, node.outputs
        self._needed.update(inputs)

        def step(run: _Run) -> None:
            run.values[output] = function(*[run.values[x] for x in inputs])

        return step

    def _control(self, node: Node) -> Step:
        is_loop = node.name == "scf.for"
        bounds, bodies = node.inputs[: 3 if is_loop else 1], list(map(self._compile, node.regions))
        if not self._needed.isdisjoint([*node.outputs, *node.regions[0].arguments[1:]]):
            raise ValueError("the estimator cannot follow a branch that depends on what a loop or a branch computed")
        self._needed.update(bounds)

        def branch(run: _Run) -> None:
            for body in bodies[:1] if run.values[bounds[0]] else bodies[1:]:
                for step in body:
                    step(run)

        def loop(run: _Run) -> None:
            for index in range(*[run.values[x] for x in bounds]):
                run.values[node.regions[0].arguments[0]] = index
                for step in bodies[0]:
                    step(run)

        return loop if is_loop else branch

    def _transfer(self, node: Node) -> Step:
        kinds = [(mosaic.space_of(x.type), x.type) for x in node.op.operands]
        semaphore = node.inputs[[space for space, _ in kinds].index("semaphore_mem")]
        size = mosaic.bytes_of(next(kind for space, kind in kinds if space != "semaphore_mem"))
        self._needed.add(semaphore)
        if node.name == "tpu.enqueue_dma":
            return lambda run: run.clock.start(run.values[semaphore].item(), size, size)
        return lambda run: run.clock.wait(run.values[semaphore].item(), size)


def _function_of(node: Node) -> Callable[..., Any]:
    if node.name in _ARITHMETIC:
        return _ARITHMETIC[node.name]
    if node.name == "arith.cmpi" and (predicate := node.op.attributes["predicate"].value) < len(_COMPARISONS):
        return _COMPARISONS[predicate]  # type: ignore[no-any-return]
    if node.name not in ("tpu.memref_slice", "tpu.memref_squeeze"):
        raise UnknownOperation(node)
    shape = node.op.results[0].type.shape
    if node.name == "tpu.memref_squeeze":
        return lambda x: x.reshape(shape)
    return lambda x, *starts: x[tuple(slice(n, n + size) for n, size in zip(starts, shape, strict=True))]
