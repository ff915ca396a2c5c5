"""The text that `megattn check` prints."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.schedule import Axis, schedule
from megattn.estimator.hlo import take_inventory
from megattn.estimator.kernel import METHODS
from megattn.estimator.step.estimate import StepEstimate
from megattn.hardware.chips import GIB, Slice
from megattn.hardware.compiler_flags import spelled
from megattn.layers.selectors.settings import Selector
from megattn.masks import Mask
from megattn.masks.base import on_host
from megattn.models.config import KEEPS

if TYPE_CHECKING:
    from megattn.estimator.step.compiler import Compiled
    from megattn.models.base import Model

Order = Callable[[int], np.ndarray]
_NO_CHIP = (
    "This is an ESTIMATE, and no chip has run it. Other trainers' measured steps took 5% to 64% longer than such an "
    "estimate. Count a gain under 3% as a tie."
)
_COMPILED = "XLA's operations take the TPU compiler's own cycle counts, and the links their published speed."
_QUICK = (
    "The quick estimate assumes good fusion and tiling. The TPU compiler has given up to a third more time and "
    "memory, so leave out --quick before you rent the slice."
)


def heading(config: RunConfig, target: Slice, parameters: int, flags: Mapping[str, str] | None = None) -> str:
    mesh, train = config.mesh, config.train
    lines = [
        f"{parameters:,} parameters on {target.name} ({target.chips} chips), {mesh}"
        + (f" ({mesh.context_strategy})" if mesh.context > 1 else ""),
        f"A step is {train.accumulation_steps} x {train.microbatch_size} rows of {config.data.seq_length:,} tokens, "
        f"in {train.precision}. Figures are for one chip.",
    ]
    if flags is not None:
        lines += textwrap.wrap(
            f"Compiler flags: {' '.join(spelled(flags)) or 'none'}", 120, subsequent_indent="  ", break_on_hyphens=False
        )
    if mesh.slices > 1:
        lines.append(f"This compiles one of the {mesh.slices} slices, without the gradients' all-reduce between them.")
    return "\n".join(lines)


def times(estimate: StepEstimate) -> str:
    timing, figures = estimate.timing, estimate.figures()
    if timing is None:
        return f"\nTime: no estimate, because {estimate.no_time}"
    title = (
        f"Time: {figures['step_ms']:,.1f} ms a step, {figures['tokens_per_second_per_chip']:,.0f} tokens/s/chip, "
        f"MFU {figures['mfu']:.1%}, on {estimate.documents}"
    )
    kinds = [
        (kind.replace("_", " "), f"{1e3 * x:9,.1f} ms {x / timing.total:4.0%}") for kind, x in timing.seconds.items()
    ]
    kernels = timing.seconds["kernels"]
    imbalance = (
        f"Imbalance: the slowest chip takes {kernels / (kernels - timing.waiting) if kernels else 1:.2f} x the mean in "
        f"the kernels, and {figures['imbalance']:.2f} x in the whole step."
    )
    methods = " and ".join(dict.fromkeys(METHODS[layer.method] for layer in timing.layers))
    priced = f"The kernels' times come from {methods}." if methods else "No layer runs a Pallas kernel."
    if any(layer.config.selector for layer in timing.layers):
        priced += " A selector's choices count as random, and its sorts cost only their traffic."
    layers = [
        (
            f"{x.copies} x {x.config.build_mask()}"
            + (f", selector {x.config.selector.kind}" if x.config.selector else ""),
            ", ".join(f"{name} {1e3 * seconds:,.3f} ms" for name, seconds in x.seconds.items()),
        )
        for x in timing.layers
    ]
    trust = textwrap.wrap(f"{_NO_CHIP} {priced} {_QUICK if estimate.quick else _COMPILED}", 120)
    if (ratios := estimate.expert_flops) is not None:
        imbalance += (
            f"\nExperts: under the worst routing, their kernels' tiles take {ratios[0]:.2f} x the FLOPs of the chosen "
            f"experts, and {ratios[1]:.2f} x with recomputation."
        )
    return "\n".join([*_table(title, kinds), imbalance, *trust, *_table("Kernels of each layer, in one part", layers)])


def body(config: RunConfig, target: Slice, compiled: Compiled, order: Order) -> str:
    inventory = take_inventory(compiled.hlo)
    memory = [
        ("inputs: weights, optimiser, accumulated gradients, rows", gib(compiled.argument_bytes)),
        ("outputs that reuse no input", gib(compiled.output_bytes - compiled.alias_bytes)),
        ("temporaries", gib(compiled.temporary_bytes)),
        ("program", gib(compiled.code_bytes)),
    ]
    if not compiled.code_bytes:  # A quick estimate knows only two of them.
        memory = memory[::2]
    kernels = [(f"{calls} x {kernel.name}", " ".join(kernel.operands)) for kernel, calls in inventory.kernels.items()]
    collectives = [
        (f"{calls} x {kind}", f"{inventory.collective_bytes[kind] / 2**20:,.1f} MiB")
        for kind, calls in sorted(inventory.collectives.items())
    ]
    masks = dict.fromkeys(layer.build_mask() for layer in config.model.pattern() if layer.selector is None)
    tiles = [(str(mask), _describe_tiles(mask, config, order)) for mask in masks]
    selectors = dict.fromkeys(layer.selector for layer in config.model.pattern() if layer.selector is not None)
    tiles += [(f"selector {each.kind}", _describe_selector(each, config.data.seq_length)) for each in selectors]
    share = compiled.peak_bytes / target.hbm
    return "\n".join(
        [
            *_table(
                f"HBM: {gib(compiled.peak_bytes)} of {gib(target.hbm)} ({share:.0%}), in the last part with the update",
                memory,
            ),
            *_table("Kernels in that part, with their operands on one chip", kernels),
            *_table(f"Tiles of {KEY_BLOCK} x {KEY_BLOCK} visited, for a head and a row that is one document", tiles),
            *_table("Collectives in that part, with the size of their results", collectives),
        ]
    )


def _describe_tiles(mask: Mask | None, config: RunConfig, order: Order) -> str:
    if mask is not None:  # a mask_mod can be planned only once it is traced
        mask = on_host(mask, 0, 0, config.data.seq_length, config.data.seq_length).mask
    shards = 1 if config.mesh.context_strategy == "ulysses" else config.mesh.context  # which splits heads instead
    length = config.data.seq_length + -config.data.seq_length % (KEY_BLOCK if shards == 1 else 2 * shards * KEY_BLOCK)
    keys = Axis.whole(length, KEY_BLOCK)
    held = [keys] if shards == 1 else [Axis(_runs(tokens), KEY_BLOCK) for tokens in np.split(order(length), shards)]
    visits = [schedule(mask, queries, keys, 0).live_tiles for queries in held]
    tiles = (length // KEY_BLOCK) ** 2
    text = f"{sum(visits):,} of {tiles:,} ({sum(visits) / tiles:.0%})"
    return text if shards == 1 else f"{text}; the busiest shard has {max(visits) / np.mean(visits):.2f} x the mean"


def _describe_selector(selector: Selector, length: int) -> str:
    positions, size = np.arange(length), selector.block_size
    seen = np.minimum(positions // size, selector.blocks - 1) * size + positions % size + 1
    share = seen.sum() / (positions + 1).sum()
    return (
        f"chosen at run time: {selector.blocks} blocks of {size} keys for each token, {share:.1%} of the causal pairs"
    )


def _runs(tokens: np.ndarray) -> tuple[range, ...]:
    return tuple(range(run[0], run[-1] + 1) for run in np.split(tokens, np.flatnonzero(np.diff(tokens) != 1) + 1))


def _table(title: str, rows: Sequence[tuple[str, str]]) -> Iterable[str]:
    width = max((len(label) for label, _ in rows), default=0)
    return ["", title, *([f"  {label:{width}}  {value}" for label, value in rows] or ["  none"])]


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def check_state_fits(model: Model, config: RunConfig, target: Slice) -> None:
    """Checks that the weights, gradients and optimiser state would fit the slice if they were perfectly sharded.

    This bound holds for every mesh, and needs no compiler.
    """
    parameters, by_muon = (
        sum(x.numel() for x in model.parameters()),
        model.matrices() if config.train.optimizer == "muon" else {},
    )
    # Beside a weight there are its gradient, and Muon's one moment or AdamW's two. All are float32.
    state = 4 * sum(x.numel() * (1 + x.requires_grad * (2 if x in by_muon else 3)) for x in model.parameters())
    if state / target.chips > target.hbm:
        raise InputError(
            f"out of memory on {target.name}, whatever the mesh: {parameters:,} parameters with their gradients and "
            f"optimiser state take {gib(state / target.chips)} of HBM on each of {target.chips} chips, which have "
            f"{gib(target.hbm)}. Use a smaller model, or a slice of more than {math.ceil(state / target.hbm)} chips"
        )


def refusal(reason: str, config: RunConfig, target: Slice) -> InputError:
    """Returns an out-of-memory error that lists the remedies that apply to this config."""
    mesh, rows = config.mesh, config.train.microbatch_size // config.mesh.row_shards
    remedies = {
        "set model.recompute=true": not config.model.recompute,
        **{f"set model.{key}=false": getattr(config.model, key) for key in reversed(KEEPS)},
        "raise train.loss_chunks": config.train.loss_chunks < 16,
        "set train.bfloat16_residual=true": config.train.precision == "bfloat16" and not config.train.bfloat16_residual,
        "set train.precision=bfloat16": config.train.precision != "bfloat16",
        f"raise train.accumulation_steps, since a chip takes {rows} rows at once": rows > 1,
        "move chips from mesh.data to mesh.fsdp": mesh.shape["data"] > mesh.slices,
        "set mesh.sequence_parallel=true": mesh.tensor > 1 and not mesh.sequence_parallel,
        "raise mesh.context or mesh.tensor": True,
        "shorten data.seq_length, or use a larger slice": True,
    }
    advice = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    return InputError(f"out of memory on {target.name}, whose chips have {gib(target.hbm)}: {reason}. Try: {advice}")
