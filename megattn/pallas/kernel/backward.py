"""The fused backward kernel: one walk over each tile's live keys gives all three gradients.

A tile's dq is complete when its walk ends. dk and dv are summed over all tiles and turns of their owner, in VMEM
where they fit and otherwise in HBM.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import GRANULE
from megattn.formulas.derivative import chain
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel.launch import Keys, Launch, Queries, Ref, pad
from megattn.pallas.kernel.loops import loop, walk
from megattn.pallas.kernel.scores import Logits, Visit
from megattn.pallas.kernel.tile import LOG2_E, Position, Tile, Unit, assemble, dot, staggered
from megattn.pallas.plan.tables import Tables
from megattn.pallas.problem import Gradients, Operands, Problem, Saved


class State(NamedTuple):
    """A tile's state, with a column for each query of each head."""

    dq: Ref  # [D, columns]
    lse: Ref  # [1, columns], in base 2
    delta: Ref  # [1, columns]: what the softmax's derivative subtracts from each weight's cotangent


def backward(problem: Problem, operands: Operands, given: Saved) -> Gradients:
    launch = Launch.prepare(problem, operands, backward=True)
    layout, (q, k, v) = launch.layout, launch.padded[:3]
    given = given._replace(lse=pad(given.lse, 3, layout.block, math.inf))  # a padded query has weights of 0
    saved = given.map(lambda x, axis: launch.by_queries(x) if axis == 2 else launch.statistic(x))
    dtype = jnp.float32 if layout.streams else q.dtype
    shapes = [launch.oriented(x.shape[0], x.shape[1] * layout.split, *x.shape[2:]) for x in (k, v)]
    results = launch.query_output(q.shape[3]), *(launch.by_keys(jax.ShapeDtypeStruct(s, dtype), 1) for s in shapes)
    whole = {place: (*q.shape[:2], *launch.plan.captured[place].shape[2:]) for place in problem.spec.trained}
    kinds = problem.spec.captured
    d_captured = {n: launch.captured(jax.ShapeDtypeStruct(shape, jnp.float32), kinds[n]) for n, shape in whole.items()}
    zeros = [launch.by_keys(jnp.zeros(shape, dtype), 1) for shape in shapes if layout.streams]
    state = State(*(pltpu.VMEM((rows, layout.heads * layout.tile), jnp.float32) for rows in (q.shape[3], 1, 1)))
    sums = None if layout.streams else launch.key_scratch(length=k.shape[2], dtype=jnp.float32)
    inputs, scratch = (launch.queries(), launch.keys(), saved, zeros), (state, sums, launch.stream_scratch(True))
    d_captured, dq, dk, dv = launch.call(
        "megattn_backward", _kernel, inputs, (d_captured, *results), scratch, ordered=2, aliased=len(zeros)
    )

    if layout.streams:
        dk, dv = (x * factor for x, factor in zip((dk, dv), _key_factors(problem), strict=True))
    if layout.split > 1:
        dk, dv = (x.reshape(*k.shape[:2], layout.split, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    pairs = zip((dq, dk, dv), operands[:3], strict=True)
    dq, dk, dv = (launch.orient(dx)[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for dx, x in pairs)
    return Gradients(dq, dk, dv, tuple(_returned(launch, *each) for each in d_captured.items()))


def _returned(launch: Launch, place: int, gradient: jax.Array) -> jax.Array:
    """The kernel gives each row and head its own gradient of a captured input, for the device's own tokens."""

    def as_in_the_kernel(x: jax.Array) -> jax.Array:
        along = launch.problem.spec.captured[place].along
        return jnp.broadcast_to(
            launch.plan.window.take(launch.problem, x, along, launch.layout.sheared), gradient.shape
        )

    return jax.vjp(as_in_the_kernel, launch.padded.captured[place])[1](gradient)[0]


def _key_factors(problem: Problem) -> tuple[float, float]:
    """The constants left out of the sums of dk and dv."""
    return problem.spec.scale, 1 / (1 - problem.spec.dropout)


def _kernel(
    launch: Launch, tables: Tables, inputs: tuple[Queries, Keys, Saved, Any], outputs: Any, scratch: Any
) -> None:
    (queries, keys, saved, _), (d_captured, dq, *key_outputs), (state, sums, stream) = inputs, outputs, scratch
    layout, position = launch.layout, Position.here()
    dk, dv = sums or key_outputs
    keys = keys._replace(dk=dk, dv=dv)

    def differentiate(index: Any) -> None:
        tile = Tile(launch, tables, queries, position, index)
        _begin(tile, saved, state)
        walk(tile, keys, stream, lambda visit: _accumulate(visit, saved.d_out, state, d_captured))
        for head in range(layout.heads):
            tile.store(dq, head, state.dq[:, tile.lanes(range(head, head + 1))] * tile.spec.scale)

    def over_keys(when: jax.Array, action: Any) -> None:
        length = launch.padded.k.shape[2]
        size = math.gcd(length, 4 * GRANULE)

        def on_slice(index: Any) -> None:
            start = index * size if isinstance(index, int) else pl.multiple_of(index * size, size)
            action(launch.oriented(slice(None), pl.ds(start, size), slice(None)))

        if not layout.streams:
            pl.when(when)(lambda: loop(0, length // size, on_slice))

    def clear(where: Any) -> None:
        for ref in sums:
            ref[where] = jnp.zeros(ref.at[where].shape, ref.dtype)

    def write(where: Any) -> None:
        for ref, total, factor in zip(key_outputs, sums, _key_factors(launch.problem), strict=True):
            ref[where] = (total[where] * factor).astype(ref.dtype)

    for place, ref in d_captured.items():
        is_new = launch.problem.spec.captured[place].along in ("query", "pair") or position.block == 0
        pl.when(is_new)(partial(_clear, ref))
    over_keys((position.turn == 0) & (position.block == 0), clear)
    loop(0, layout.tiles_per_block, differentiate)
    over_keys((position.turn == launch.grid[2] - 1) & (position.block == launch.grid[3] - 1), write)


def _clear(ref: Ref) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _begin(tile: Tile, saved: Saved, state: State) -> None:
    _clear(state.dq)
    for heads in (range(head, head + 1) for head in range(tile.layout.heads)):
        products = tile.load(saved.out, heads).astype(jnp.float32) * tile.load(saved.d_out, heads).astype(jnp.float32)
        delta = (products if tile.layout.length_last else products.T).sum(0, keepdims=True)
        if saved.d_lse is not None:
            delta -= tile.load_rows(saved.d_lse, heads)
        lse = tile.load_rows(saved.lse, heads)
        blind = lse == -math.inf  # every logit is then masked, and any finite shift gives weights of 0
        state.lse[:, tile.lanes(heads)] = jnp.where(blind, 0.0, lse * LOG2_E)
        state.delta[:, tile.lanes(heads)] = jnp.where(blind, 0.0, delta)


def _accumulate(visit: Visit, d_out: Ref, state: State, d_captured: dict[int, Ref]) -> None:
    tile, keys, q = visit.tile, visit.step.keys, visit.tile.queries.q

    def score(unit: Unit) -> tuple[jax.Array, jax.Array]:
        return visit.against(keys.k, q, unit), visit.against(keys.v, d_out, unit)

    def sum_over_queries(coefficients: jax.Array, ref: Ref, unit: Unit) -> jax.Array:
        rows = tile.load(ref, unit.heads)
        return dot(rows, coefficients, 1) if visit.layout.length_last else dot(coefficients, rows)

    def add(unit: Unit, products: jax.Array, d_weights: jax.Array) -> None:
        lanes = tile.lanes(unit.heads)
        logits = visit.logits(unit, products, backward=True)
        weights = jnp.exp2(logits.values - state.lse[:, lanes])
        if visit.spec.dropout:
            d_weights = visit.dropped(unit, d_weights) * (1 / (1 - visit.spec.dropout))
        d_scores = _through_mod(visit, unit, logits, weights * (d_weights - state.delta[:, lanes]), d_captured)
        d_scores = (d_scores if logits.slope is None else d_scores * logits.slope).astype(q.dtype)
        keys.dv[visit.index(unit)] += sum_over_queries(visit.dropped(unit, weights).astype(q.dtype), d_out, unit)
        keys.dk[visit.index(unit)] += sum_over_queries(d_scores, q, unit)
        state.dq[:, lanes] += dot(visit.load(keys.k, unit, keys_first=False), d_scores)

    staggered(visit.units(), score, add, visit.layout.lookahead)


def _through_mod(
    visit: Visit, unit: Unit, logits: Logits, d_scores: jax.Array, d_captured: dict[int, Ref]
) -> jax.Array:
    """Adds to the captured inputs' gradients, and returns the cotangent of the score that the score_mod took."""

    def through_piece(start: int, head: int) -> jax.Array:
        cotangent, modified = visit.piece(unit, d_scores, start, head), logits.modified[start, head]
        for place, slope in modified.by_captured.items():
            along = visit.spec.captured[place].along
            visit.add_to_captured(d_captured[place], along, start, head, chain(cotangent, slope, JAX))
        return chain(cotangent, modified.by_score, JAX)

    return assemble(unit, unit.heads, through_piece) if logits.modified else d_scores
