"""Estimates the memory and the time of a whole optimiser step, with the TPU compiler or without it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.estimator.hlo import Program, take_inventory
from megattn.estimator.step.analytical import AnalyticalSchedule, temporary_bytes
from megattn.estimator.step.compiler import Compiled, compile_graph, partition
from megattn.estimator.step.costs import KINDS, Costs, Replay
from megattn.estimator.step.kernel_time import Documents, Price, shares_of
from megattn.hardware.chips import CHIPS, GIB, Slice
from megattn.hardware.compiler_flags import overlaps_all_reduce
from megattn.layers.config import AttentionConfig
from megattn.models.base import Model
from megattn.models.config import ModelConfig
from megattn.training.metrics import Flops


class KernelPrices(NamedTuple):
    prices: dict[str, Price]  # by kernel
    method: str  # a key of the kernel estimator's METHODS


Pricer = Callable[
    [RunConfig, AttentionConfig], KernelPrices
]  # It raises an InputError for a layer that it cannot price.


class LayerTime(NamedTuple):
    """One kind of layer, in one part of a step."""

    config: AttentionConfig
    copies: int  # the layers of this kind
    seconds: dict[str, float]  # of each kernel in one layer, on the slowest chip, with any recomputation
    waiting: float  # the part of those in which an average chip is idle
    method: str


class StepTime(NamedTuple):
    """One optimiser step on the slowest chip."""

    seconds: dict[str, float]  # by kind
    waiting: float  # the part of the kernels' seconds in which an average chip is idle
    tokens: float  # for each chip, as are the FLOPs
    flops: float
    layers: list[LayerTime]  # those that run the Pallas kernels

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
    no_time: str | None  # why there is no timing
    expert_flops: tuple[float, float] | None = None  # over the chosen experts': of the kernels' tiles, and of the step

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
        facts |= {} if self.expert_flops is None else {"expert_flops_ratio": self.expert_flops[1]}
        if timing is None:
            return facts | dict.fromkeys(
                ("step_ms", "tokens_per_second_per_chip", "mfu", "time_ms", "imbalance", "layers")
            )
        return facts | {
            "step_ms": 1e3 * timing.total,
            "tokens_per_second_per_chip": timing.tokens / timing.total,
            "mfu": timing.flops / timing.total / CHIPS[self.target.chip].flops,
            "time_ms": {kind: 1e3 * seconds for kind, seconds in timing.seconds.items()},
            "imbalance": timing.total / (timing.total - timing.waiting),
            "layers": [
                {"layers": x.copies, "mask": str(x.config.build_mask()), "method": x.method}
                | {"kernels_ms": {name: 1e3 * seconds for name, seconds in x.seconds.items()}}
                for x in timing.layers
            ],
        }


def why_no_time(target: Slice) -> str | None:
    return None if CHIPS[target.chip].step else f"the estimator has no model of {target.chip}"


def estimate_step(
    config: RunConfig,
    target: Slice,
    documents: Documents,
    flags: Mapping[str, str],
    *,
    quick: bool,
    pricer: Pricer,
    announce: Callable[[str], None] = lambda stage: None,
) -> StepEstimate:
    """The process must have one virtual device of torch_xla for each chip. `config.mesh.data` must be set."""
    from megattn.estimator.step.trace import model_of, trace_step  # It loads torch_xla.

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
    timing, layers, model = None, [], model_of(config)
    if (no_time := why_no_time(target)) is None:
        announce("Estimating its time")
        try:
            layers = _layer_times(config, step.frozen, documents, pricer)
        except InputError as error:
            no_time = str(error).splitlines()[0]
    if no_time is None:
        costs, calls = Costs(program, target), _calls(program).items()
        each = {name: sum(x.copies * x.seconds.get(name, 0) for x in layers) / count for name, count in calls}
        overlapping = ["all-gather", "collective-permute"] + ["all-reduce"] * overlaps_all_reduce(flags)
        spent = (AnalyticalSchedule(costs, each, overlapping) if quick else Replay(costs, each)).run(program.entry)
        microbatches, shares = config.train.accumulation_steps, len(documents.steps) * config.mesh.size
        lengths = np.concatenate([row for rows in documents.steps for row in rows])
        work = int(lengths.sum()) / shares, Flops(model, config.data.seq_length).of(lengths) / shares
        waiting = microbatches * sum(x.copies * x.waiting for x in layers)
        timing = StepTime({kind: microbatches * spent[kind] for kind in KINDS}, waiting, *work, layers)
    experts = _expert_flops(program, model, config)
    return StepEstimate(
        config, target, quick, compiled, step.token_order, documents.description, timing, no_time, experts
    )


def _expert_flops(program: Program, model: Model, config: RunConfig) -> tuple[float, float] | None:
    """Both ratios are for the worst routing. The second also counts recomputation, and any teacher."""
    scopes = program.computations.values()
    if not (problems := [x for scope in scopes for op in scope.values() if (x := op.grouped(scope))]):
        return None
    tokens, done = (
        config.train.microbatch_size * config.data.seq_length / config.mesh.size,
        sum(x.most_work[0] for x in problems),
    )
    each = sum(
        (6 if x.requires_grad else 4) * x.numel() * share for x, share in model.matrices().items() if x.dim() == 3
    )
    return (done / sum(x.needed_flops for x in problems), done / (tokens * each)) if each else None


def _calls(program: Program) -> Counter[str]:
    calls = Counter[str]()
    for kernel, count in take_inventory(program).kernels.items():
        calls[kernel.name] += count
    return calls


def _layer_times(
    config: RunConfig, frozen: ModelConfig | None, documents: Documents, pricer: Pricer
) -> list[LayerTime]:
    """A frozen model, such as a teacher, runs only the forward kernels."""
    model, layers = config.model, []
    recomputes = model.recompute and not model.keep_attention
    for trains, (layer, numbers) in [
        (x is model, kind) for x in (model, frozen) if x is not None for kind in x.kinds()
    ]:
        if layer.backend not in ("auto", "pallas"):
            continue  # Its attention consists of XLA's own operations.
        (prices, method), shares = pricer(config, layer), shares_of(config, layer, documents)
        prices = {name: x for name, x in prices.items() if trains or "forward" in name}
        runs = {name: 1 + ("forward" in name and trains and recomputes) for name in prices}
        seconds = {name: runs[name] * (x.tile * shares.tiles + x.visit * shares.slowest) for name, x in prices.items()}
        waiting = sum(runs[name] * x.visit for name, x in prices.items()) * (shares.slowest - shares.mean)
        layers.append(LayerTime(layer, len(numbers), seconds, waiting, method))
    return layers


def _one_slice(config: RunConfig) -> RunConfig:
    """Returns the config of one slice of a multi-slice job. Every slice runs the same step on its share of the rows."""
    count = config.mesh.slices
    mesh = dataclasses.replace(config.mesh, data=config.mesh.shape["data"] // count, slices=1)
    train = dataclasses.replace(config.train, batch_size=config.train.batch_size // count)
    return dataclasses.replace(config, mesh=mesh, train=train)
