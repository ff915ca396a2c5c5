"""Estimates the memory and the time of a whole optimiser step, with the TPU compiler or without it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megattn.config.schema import MeshConfig, RunConfig
from megattn.estimator.hlo import Program, take_inventory
from megattn.estimator.step.analytical import AnalyticalSchedule, temporary_bytes
from megattn.estimator.step.compiler import Compiled, compile_graph, partition
from megattn.estimator.step.costs import KINDS, Costs, Replay
from megattn.estimator.step.kernel_time import Documents, LayerPrices, shares_of
from megattn.hardware.chips import CHIPS, GIB, Slice, StepRates
from megattn.hardware.compiler_flags import overlaps_all_reduce
from megattn.layers.config import AttentionConfig
from megattn.training.metrics import Flops

# Returns the kernel estimator's seconds for each pass of a layer on one row of segment ids, or None if it has none.
Measure = Callable[[RunConfig, AttentionConfig, np.ndarray], Mapping[str, float] | None]
_LONGEST_MEASURED = 32768  # tokens. The kernel estimator follows every step of the grid.


class StepTime(NamedTuple):
    """One optimiser step on the slowest chip."""

    seconds: dict[str, float]  # by kind
    waiting: float  # the part of the kernels' seconds in which an average chip is idle
    tokens: float  # for each chip, as are the FLOPs
    flops: float
    measured: bool  # whether the kernel estimator has priced every layer

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True)
class StepEstimate:
    config: RunConfig
    target: Slice
    quick: bool
    compiled: Compiled
    token_order: Callable[[int], np.ndarray]
    documents: str
    timing: StepTime | None

    def figures(self) -> dict[str, Any]:
        """Returns what `megattn check --json` writes."""
        config, timing = self.config, self.timing
        facts = {
            "estimate": "quick" if self.quick else "compiled",
            "topology": self.target.name,
            "documents": self.documents,
            "hbm_gib": self.compiled.peak_bytes / GIB,
            "fits": self.compiled.peak_bytes <= self.target.hbm,
            "rows_per_chip": config.train.microbatch_size // config.mesh.row_shards,
            "accumulation_steps": config.train.accumulation_steps,
        }
        if timing is None:
            return facts | dict.fromkeys(("step_ms", "tokens_per_second_per_chip", "mfu", "time_ms", "imbalance"))
        return facts | {
            "step_ms": 1e3 * timing.total,
            "tokens_per_second_per_chip": timing.tokens / timing.total,
            "mfu": timing.flops / timing.total / CHIPS[self.target.chip].flops,
            "time_ms": {kind: 1e3 * seconds for kind, seconds in timing.seconds.items()},
            "imbalance": timing.total / (timing.total - timing.waiting),
        }


def why_no_time(config: RunConfig, target: Slice) -> str | None:
    if CHIPS[target.chip].step is None:
        return f"the estimator has no model of {target.chip}"
    if any(layer.selector for layer in config.model.pattern()):
        return "the estimator has no model of the kernels for a selector"
    return None


def estimate_step(
    config: RunConfig,
    target: Slice,
    documents: Documents,
    flags: Mapping[str, str],
    *,
    quick: bool,
    measure: Measure | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> StepEstimate:
    """The process must have one virtual device of torch_xla for each chip. `config.mesh.data` must be set."""
    from megattn.estimator.step.trace import empty_model, trace_step  # It loads torch_xla.

    announce("Recording the step")
    step = trace_step(_one_slice(config), target, placed=not quick)
    if quick:
        announce("Partitioning it")
        program = Program(hlo := partition(step.graph, target.chips, step.inputs))
        arguments = sum(op.nbytes for op in program.entry.values() if op.op == "parameter")
        compiled = Compiled(hlo, arguments, 0, 0, temporary_bytes(program), 0)
    else:
        announce("Compiling it, which takes some minutes")
        compiled = compile_graph(step.graph, target.name, step.inputs)
        program = Program(compiled.hlo)
    timing = None
    if why_no_time(config, target) is None:
        announce("Estimating its time")
        kernels, costs = _kernel_seconds(config, target, documents, measure), Costs(program, target)
        each = {name: kernels.slowest[name] / calls for name, calls in _calls(program).items()}
        overlapping = ["all-gather", "collective-permute"] + ["all-reduce"] * overlaps_all_reduce(flags)
        spent = (AnalyticalSchedule(costs, each, overlapping) if quick else Replay(costs, each)).run(program.entry)
        microbatches, shares = config.train.accumulation_steps, len(documents.steps) * config.mesh.size
        lengths = np.concatenate([row for rows in documents.steps for row in rows])
        work = int(lengths.sum()) / shares, Flops(empty_model(config), config.data.seq_length).of(lengths) / shares
        timing = StepTime(
            {kind: microbatches * spent[kind] for kind in KINDS},
            microbatches * kernels.waiting,
            *work,
            kernels.measured,
        )
    return StepEstimate(config, target, quick, compiled, step.token_order, documents.description, timing)


def _calls(program: Program) -> Counter[str]:
    calls = Counter[str]()
    for kernel, count in take_inventory(program).kernels.items():
        calls[kernel.name] += count
    return calls


class _KernelSeconds(NamedTuple):
    """All layers' kernels in one part of a step."""

    slowest: dict[str, float]  # by pass
    waiting: float
    measured: bool


def _kernel_seconds(config: RunConfig, target: Slice, documents: Documents, measure: Measure | None) -> _KernelSeconds:
    model, rates = config.model, CHIPS[target.chip].step
    assert rates is not None
    runs = {"forward": 2 if model.recompute and not model.keep_attention else 1, "backward": 1}
    slowest, waiting, measured, pattern = dict.fromkeys(runs, 0.0), 0.0, measure is not None, model.pattern()
    for first, layer in enumerate(pattern[: model.num_layers]):
        if layer.backend not in ("auto", "pallas"):
            continue  # Its attention consists of XLA's own operations.
        shares = shares_of(config, layer, documents, rates)
        found = _measured_weights(config, layer, documents, rates, measure)
        measured &= found is not None
        for name, weight in (found or {"forward": rates.forward_share, "backward": 1 - rates.forward_share}).items():
            count = weight * runs[name] * len(range(first, model.num_layers, len(pattern)))
            slowest[name] += count * shares.slowest
            waiting += count * (shares.slowest - shares.mean)
    return _KernelSeconds(slowest, waiting, measured)


def _measured_weights(
    config: RunConfig, layer: AttentionConfig, documents: Documents, rates: StepRates, measure: Measure | None
) -> dict[str, float] | None:
    """Returns each pass's time over the price of both, on one of the dearer rows. That scales all the prices."""
    if measure is None:
        return None
    rows, length = documents.steps[0], min(config.data.seq_length, _LONGEST_MEASURED)
    row = sorted(rows, key=lambda lengths: np.square(lengths, dtype=float).sum())[3 * len(rows) // 4]
    ids = np.repeat(np.arange(len(row), dtype=np.int32), row)[:length]
    whole_rows = dataclasses.replace(config, mesh=MeshConfig(tensor=config.mesh.tensor))
    seconds = measure(whole_rows, layer, np.pad(ids, (0, length - len(ids)), constant_values=-1)[None])
    price = LayerPrices(layer, whole_rows.mesh, length, config.train.precision, rates).of_row(np.bincount(ids)).item()
    return None if seconds is None else {name: each / price for name, each in seconds.items()}


def _one_slice(config: RunConfig) -> RunConfig:
    """Returns the config of one slice of a multi-slice job. Every slice runs the same step on its share of the rows."""
    count = config.mesh.slices
    mesh = dataclasses.replace(config.mesh, data=config.mesh.shape["data"] // count, slices=1)
    train = dataclasses.replace(config.train, batch_size=config.train.batch_size // count)
    return dataclasses.replace(config, mesh=mesh, train=train)
