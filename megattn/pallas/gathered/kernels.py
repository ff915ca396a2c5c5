"""The two gathering kernels, and the pallas_call that runs either on one section of the keys.

The grid's axes are the batch row, the KV head and a block of bundles. A KV head stays in VMEM, with its gradients,
while the last axis goes through the queries.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
from megattn.pallas.gathered.config import FEW_ROWS
from megattn.pallas.gathered.scores import Bundle, Fixed, Inputs, Step, Windows
from megattn.pallas.jax_compat import tracing_kernel
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel.launch import Ref
from megattn.pallas.kernel.tile import dot, loop

_LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a row with no key yet subtracts no infinity
_STATISTICS = 8  # the rows of the forward kernel's second output. The first is the row's maximum, and the rest its sum.
Scalars = dict[str, jax.Array]
Pair = Sequence[jax.Array]  # for dv and for dk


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

    def weigh(windows: Windows, products: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits = windows.logits(products).values
        row_max = jnp.maximum(state[0], logits.max(1, keepdims=True))
        weights, decay = (step.fixed.problem.exp2((x - row_max) * in_base_2) for x in (logits, state[0]))
        total = state[1] * decay + weights.sum(1, keepdims=True)
        return windows.dropped(weights).astype(inputs.v.dtype), row_max, total, state[2] * decay

    def add(each: list[Windows], states: list[Any]) -> list[Any]:
        found = list(map(weigh, each, _with_keys(each, [x.bundle.q for x in each], inputs.k, 1), states))
        terms = _with_keys(each, [weights for weights, *_ in found], inputs.v, 0)
        return [(row_max, total, old + term) for (_, row_max, total, old), term in zip(found, terms, strict=True)]

    def finish(bundle: Bundle, state: tuple[jax.Array, ...]) -> None:
        row_max, total, summed = state
        out[bundle.rows, :] = (summed * (1 / jnp.where(total == 0, 1.0, total))).astype(out.dtype)
        columns[bundle.rows, :] = jnp.where(lax.broadcasted_iota(jnp.int32, (rows, LANES), 1) == 0, row_max, total)

    sizes = (1, _LOWEST), (1, 0), (out.shape[1], 0)
    start = tuple(jnp.full((rows, size), value, jnp.float32) for size, value in sizes)
    _walk(step, start, add, finish)
    statistics[...] = columns[...].T[:_STATISTICS]


def _backward(step: Step, d_out: Ref, dq: Ref, dk: Ref, dv: Ref) -> None:
    inputs, config = step.inputs, step.fixed.config

    def coefficients(windows: Windows, *products: jax.Array) -> list[jax.Array]:
        bundle, logits = windows.bundle, windows.logits(products[0], backward=True)
        shifted = (logits.values - bundle.notes["row_max"]) * LOG2_E if step.fixed.relative else logits.values
        weights = step.fixed.problem.exp2(shifted - bundle.notes["lse"])
        d_scores = chain(weights * (windows.dropped(products[1]) - bundle.notes["delta"]), logits.by_score, JAX)
        d_scores = d_scores if logits.slope is None else d_scores * logits.slope
        return [x.astype(inputs.k.dtype) for x in (windows.dropped(weights), d_scores)]

    def add(each: list[Windows], sums: list[jax.Array]) -> list[jax.Array]:
        rows = [(d_out[x.bundle.rows, :], x.bundle.q) for x in each]
        products = _with_keys(each, [q for _, q in rows], inputs.k, 1)
        found = list(map(coefficients, each, products, _with_keys(each, [x for x, _ in rows], inputs.v, 1)))
        d_queries = _with_keys(each, [d_scores for _, d_scores in found], inputs.k, 0)
        for windows, terms in zip(each, _sums_over_rows(found, rows), strict=True):
            for ref, term in zip((dv, dk), terms, strict=True):
                windows.add_to(ref, term)
        return list(map(jnp.add, sums, d_queries))

    def finish(bundle: Bundle, summed: jax.Array) -> None:
        dq[bundle.rows, :] = (summed * step.fixed.problem.settings.scale).astype(dq.dtype)

    size = math.gcd(config.section, 4 * KEY_BLOCK)

    def clear(index: Any) -> None:
        for ref in (dk, dv):
            start = index * size if isinstance(index, int) else pl.multiple_of(index * size, size)
            ref[pl.ds(start, size), :] = jnp.zeros((size, ref.shape[1]), ref.dtype)

    pl.when(pl.program_id(2) == 0)(lambda: loop(0, config.section // size, clear))
    _walk(step, jnp.zeros((config.rows, dq.shape[1]), jnp.float32), add, finish)


def _with_keys(each: list[Windows], rows: list[jax.Array], ref: Ref, axis: int) -> list[jax.Array]:
    """Multiplies each bundle's rows by its own windows of k or v. `axis` is 1 to sum over channels, and 0 over keys.

    Loading the windows into the matrix unit takes longer than these few rows do. So where one bundle's would fill only
    half of the unit, two bundles share it.
    """
    fixed, keys = each[0].step.fixed, [windows.fetch(ref) for windows in each]
    count, size = fixed.config.rows, ref.shape[1]
    if fixed.problem.chip.mxu != 2 * size or size != LANES or count > FEW_ROWS or len(each) % 2:
        return [dot(x, own, axis) for x, own in zip(rows, keys, strict=True)]
    results = []
    for first in range(0, len(each), 2):
        (x, y), both = rows[first : first + 2], jnp.concatenate(keys[first : first + 2], 1)
        if axis:
            x, y = jnp.concatenate([x, jnp.zeros_like(x)], 1), jnp.concatenate([jnp.zeros_like(y), y], 1)
        joined = dot(jnp.concatenate([x, y]), both, axis)
        results += [joined[:count], joined[count:]] if axis else [joined[:count, :size], joined[count:, size:]]
    return results


def _sums_over_rows(coefficients: Sequence[Pair], rows: Sequence[Pair]) -> Iterator[Pair]:
    """Yields `coefficients.T @ rows` for each bundle, as the terms of dv and dk. It transposes as little as it can."""
    count, sizes = len(rows[0][0]), [x.shape[1] for x in rows[0]]
    if not (most := LANES // (2 * count)):
        for pairs in map(zip, coefficients, rows):
            yield [dot(x.T, c).T if count > 2 * LANES else dot(c.T, x) for c, x in pairs]
        return
    if len(rows) > most:
        for part in (slice(most), slice(most, None)):
            yield from _sums_over_rows(coefficients[part], rows[part])
        return

    # A transposition takes 128 rows, however few are in use. So all share one, and zeros hide the other bundles'.
    turned = jnp.concatenate([c for pair in coefficients for c in pair]).T
    for bundle, pair in enumerate(rows):
        placed = [
            jnp.concatenate([x if n == place else jnp.zeros_like(x) for n in range(2 * len(rows))])
            for place, x in enumerate(pair, 2 * bundle)
        ]
        if sizes[0] % LANES:
            yield [dot(turned, x) for x in placed]
        else:  # Side by side, the two fill a matrix unit of side 256.
            both = dot(turned, jnp.concatenate(placed, 1))
            yield [both[:, : sizes[0]], both[:, sizes[0] :]]


def _walk(step: Step, start: Any, add: Callable[..., list[Any]], finish: Any) -> None:
    """Folds `add(windows, states)` over the bundles' windows, and hands each last state to `finish`.

    The compiler keeps matmuls in program order. So `add` takes all the bundles that go together, and scores them first.
    """
    config = step.fixed.config

    def take(index: Any) -> None:
        bundles = [Bundle(step, jnp.int32(index * config.together + n)) for n in range(config.together)]

        def iterate(iteration: Any, states: list[Any]) -> list[Any]:
            return add([Windows(bundle, iteration) for bundle in bundles], states)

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
