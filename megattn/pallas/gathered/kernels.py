"""The two gathering kernels, and the pallas_call that runs either on one section of the keys.

The grid's axes are the batch row, the KV head and a block of bundles. A KV head stays in VMEM, with its gradients,
while the last axis goes through the queries.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.core.settings import LOG2_E
from megattn.formulas.derivative import chain
from megattn.hardware.chips import LANES
from megattn.pallas.gathered.scores import Bundle, Fixed, Inputs, Step, Windows
from megattn.pallas.jax_compat import tracing_kernel
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel.launch import Ref
from megattn.pallas.kernel.tile import dot, loop

_LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a row with no key yet subtracts no infinity
_STATISTICS = 8  # the rows of the forward kernel's second output. The first is the row's maximum, and the rest its sum.
Scalars = dict[str, jax.Array]


def forward(fixed: Fixed, scalars: Scalars, inputs: Inputs, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's output, its greatest logit, and the sum of its weights relative to that."""
    lead, rows = inputs.q.shape[:2], inputs.q.shape[2]
    out = jax.ShapeDtypeStruct((*lead, rows, inputs.v.shape[3]), dtype)
    statistics = jax.ShapeDtypeStruct((*lead, _STATISTICS, rows), jnp.float32)
    outputs = [(out, _by_rows(fixed, out)), (statistics, _by_columns(fixed, statistics))]
    found = _call(
        "megattn_gathered_forward", _forward, fixed, scalars, inputs, [], outputs, [_columns(fixed, jnp.float32)]
    )
    return found[0], found[1][:, :, 0], found[1][:, :, 1]


def backward(fixed: Fixed, scalars: Scalars, inputs: Inputs, d_out: jax.Array, dtype: Any) -> Sequence[jax.Array]:
    """Returns dq, and float32 dk and dv. dk lacks the factor `scale`."""
    dq = jax.ShapeDtypeStruct(inputs.q.shape, dtype)
    sums = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (inputs.k, inputs.v)]
    outputs = [(dq, _by_rows(fixed, dq)), *((x, _whole_head(x)) for x in sums)]
    more = [(d_out, _by_rows(fixed, d_out))]
    return _call("megattn_gathered_backward", _backward, fixed, scalars, inputs, more, outputs, [])


def _forward(step: Step, out: Ref, statistics: Ref, columns: Ref) -> None:
    inputs, rows = step.inputs, step.fixed.config.rows
    in_base_2 = LOG2_E if step.fixed.relative else 1.0

    def score(windows: Windows) -> jax.Array:
        return windows.logits(dot(windows.bundle.q, windows.fetch(inputs.k), 1)).values

    def add(windows: Windows, logits: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row_max = jnp.maximum(state[0], logits.max(1, keepdims=True))
        weights, decay = (jnp.exp2((x - row_max) * in_base_2) for x in (logits, state[0]))
        term = dot(windows.dropped(weights).astype(inputs.v.dtype), windows.fetch(inputs.v))
        return row_max, state[1] * decay + weights.sum(1, keepdims=True), state[2] * decay + term

    def finish(bundle: Bundle, state: tuple[jax.Array, ...]) -> None:
        row_max, total, summed = state
        out[bundle.rows, :] = (summed * (1 / jnp.where(total == 0, 1.0, total))).astype(out.dtype)
        columns[bundle.rows, :] = jnp.where(lax.broadcasted_iota(jnp.int32, (rows, LANES), 1) == 0, row_max, total)

    sizes = (1, _LOWEST), (1, 0), (out.shape[1], 0)
    _walk(step, tuple(jnp.full((rows, size), value, jnp.float32) for size, value in sizes), score, add, finish)
    statistics[...] = columns[...].T[:_STATISTICS]


def _backward(step: Step, d_out: Ref, dq: Ref, dk: Ref, dv: Ref) -> None:
    inputs, config = step.inputs, step.fixed.config

    def score(windows: Windows) -> tuple[jax.Array, jax.Array]:
        bundle = windows.bundle
        return dot(bundle.q, windows.fetch(inputs.k), 1), dot(d_out[bundle.rows, :], windows.fetch(inputs.v), 1)

    def add(windows: Windows, products: tuple[jax.Array, jax.Array], summed: jax.Array) -> jax.Array:
        bundle, logits = windows.bundle, windows.logits(products[0], backward=True)
        shifted = (logits.values - bundle.notes["row_max"]) * LOG2_E if step.fixed.relative else logits.values
        weights = jnp.exp2(shifted - bundle.notes["lse"])
        d_scores = chain(weights * (windows.dropped(products[1]) - bundle.notes["delta"]), logits.by_score, JAX)
        d_scores = d_scores if logits.slope is None else d_scores * logits.slope
        windows.add_to(dv, windows.dropped(weights), d_out[bundle.rows, :])
        windows.add_to(dk, d_scores, bundle.q)
        return summed + dot(d_scores.astype(inputs.k.dtype), windows.fetch(inputs.k))

    def finish(bundle: Bundle, summed: jax.Array) -> None:
        dq[bundle.rows, :] = (summed * step.fixed.problem.settings.scale).astype(dq.dtype)

    size = math.gcd(config.section, 4 * KEY_BLOCK)

    def clear(index: Any) -> None:
        for ref in (dk, dv):
            start = index * size if isinstance(index, int) else pl.multiple_of(index * size, size)
            ref[pl.ds(start, size), :] = jnp.zeros((size, ref.shape[1]), ref.dtype)

    pl.when(pl.program_id(2) == 0)(lambda: loop(0, config.section // size, clear))
    _walk(step, jnp.zeros((config.rows, dq.shape[1]), jnp.float32), score, add, finish)


def _walk(step: Step, start: Any, score: Callable[..., Any], add: Callable[..., Any], finish: Any) -> None:
    """Folds `add(windows, score(windows), state)` over each bundle's windows, and hands the last state to `finish`.

    The compiler keeps matmuls in program order. So all the bundles that go together are scored before any is added.
    """
    config = step.fixed.config

    def take(index: Any) -> None:
        bundles = [Bundle(step, jnp.int32(index * config.together + n)) for n in range(config.together)]

        def iterate(iteration: Any, states: list[Any]) -> list[Any]:
            each = [Windows(bundle, iteration) for bundle in bundles]
            return list(map(add, each, list(map(score, each)), states))

        count = functools.reduce(jnp.maximum, [bundle.iterations for bundle in bundles])
        for bundle, state in zip(bundles, lax.fori_loop(0, count, iterate, [start] * len(bundles)), strict=True):
            finish(bundle, state)

    loop(0, config.bundles // config.together, take)


def _call(
    name: str,
    kernel: Callable[..., None],
    fixed: Fixed,
    scalars: Scalars,
    inputs: Inputs,
    more: list[tuple[Any, pl.BlockSpec]],
    outputs: list[tuple[Any, pl.BlockSpec]],
    scratch: list[Any],
) -> Sequence[jax.Array]:
    """Runs `kernel(step, *more, *outputs, *scratch)`."""
    by_group, once = inputs.table.shape[1] > 1, pl.Buffered(1)
    specs = Inputs(
        pl.BlockSpec(
            (None, None, None, *inputs.table.shape[3:]),
            lambda b, g, n, *_: (b, g if by_group else 0, n, 0, 0),
            memory_space=pltpu.SMEM,
        ),
        _by_columns(fixed, inputs.notes),
        _by_rows(fixed, inputs.q),
        _whole_head(inputs.k),
        _whole_head(inputs.v),
        tuple(
            pl.BlockSpec((None, *x.shape[1:]), lambda b, *_: (b, 0, 0), pipeline_mode=once) for x in inputs.key_notes
        ),
    )

    def flat_kernel(*refs: Ref) -> None:
        own, (columns, *rest) = refs[len(scalars)], (refs[-1], *refs[len(scalars) + 1 : -1])
        notes = own.notes[...]
        columns[...] = jnp.concatenate([notes, jnp.zeros((LANES - len(notes), notes.shape[1]), notes.dtype)]).T
        kernel(Step(fixed, dict(zip(scalars, refs, strict=False)), own, columns), *rest)

    run = pl.pallas_call(
        flat_kernel,
        out_shape=[x for x, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            len(scalars),
            (*inputs.q.shape[:2], inputs.table.shape[2]),
            [specs, *(spec for _, spec in more)],
            [spec for _, spec in outputs],
            [*scratch, _columns(fixed, jnp.int32)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=fixed.problem.chip.usable_vmem
        ),
        interpret=fixed.problem.interpret,
        name=name,
    )
    with tracing_kernel(fixed.problem.chip):
        return run(*scalars.values(), inputs, *(x for x, _ in more))  # type: ignore[no-any-return]


def _step_rows(fixed: Fixed) -> int:
    return fixed.config.bundles * fixed.config.rows


def _by_rows(fixed: Fixed, x: Any) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, _step_rows(fixed), x.shape[3]), lambda b, g, n, *_: (b, g, n, 0))


def _by_columns(fixed: Fixed, x: Any) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, x.shape[2], _step_rows(fixed)), lambda b, g, n, *_: (b, g, 0, n))


def _whole_head(x: Any) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, *x.shape[2:]), lambda b, g, *_: (b, g, 0, 0), pipeline_mode=pl.Buffered(1))


def _columns(fixed: Fixed, dtype: Any) -> Any:
    return pltpu.VMEM((_step_rows(fixed), LANES), dtype)
