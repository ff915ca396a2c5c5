"""The fused backward kernel: one walk over each tile's live keys gives all three gradients.

A tile's dq is complete when its walk ends. dk and dv are summed over all tiles and turns of their owner, in VMEM
where they fit and otherwise in HBM.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.pallas._launch import Keys, Launch, Queries, Ref
from megattn.pallas._plan import Tables
from megattn.pallas._problem import GRANULE, Gradients, Operands, Problem, Saved
from megattn.pallas._tile import LOG2_E, Position, Tile, Unit, Visit, dot, staggered
from megattn.pallas._walk import loop, walk


class State(NamedTuple):
    """A tile's state, with a column for each query of each head."""

    dq: Ref  # [D, columns]
    lse: Ref  # [1, columns], in base 2
    delta: Ref  # [1, columns]: what the softmax's derivative subtracts from each weight's cotangent


def backward(problem: Problem, operands: Operands, given: Saved) -> Gradients:
    launch = Launch.prepare(problem, operands, backward=True)
    layout, (q, k, v) = launch.layout, launch.padded[:3]
    saved = given.map(lambda x, axis: launch.by_queries(x) if axis == 2 else launch.statistic(x))
    dtype = jnp.float32 if layout.streams else q.dtype
    shapes = [launch.oriented(x.shape[0], x.shape[1] * layout.split, *x.shape[2:]) for x in (k, v)]
    results = launch.query_output(q.shape[3]), *(launch.by_keys(jax.ShapeDtypeStruct(s, dtype), 1) for s in shapes)
    zeros = [launch.by_keys(jnp.zeros(shape, dtype), 1) for shape in shapes if layout.streams]
    state = State(*(pltpu.VMEM((rows, layout.heads * layout.tile), jnp.float32) for rows in (q.shape[3], 1, 1)))
    sums = None if layout.streams else launch.key_scratch(length=k.shape[2], dtype=jnp.float32)
    inputs, scratch = (launch.queries(), launch.keys(), saved, zeros), (state, sums, launch.stream_scratch(True))
    dq, dk, dv = launch.call("megattn_backward", _kernel, inputs, results, scratch, ordered=2, aliased=len(zeros))

    if layout.streams:
        dk, dv = (x * factor for x, factor in zip((dk, dv), _key_factors(problem), strict=True))
    if layout.split > 1:
        dk, dv = (x.reshape(*k.shape[:2], layout.split, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    pairs = zip((dq, dk, dv), operands[:3], strict=True)
    return Gradients(*(launch.orient(dx)[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for dx, x in pairs))


def _key_factors(problem: Problem) -> tuple[float, float]:
    """The constants left out of the sums of dk and dv."""
    return problem.spec.scale, 1 / (1 - problem.spec.dropout)


def _kernel(
    launch: Launch, tables: Tables, inputs: tuple[Queries, Keys, Saved, Any], outputs: Any, scratch: Any
) -> None:
    (queries, keys, saved, _), (dq, *key_outputs), (state, sums, stream) = inputs, outputs, scratch
    layout, position = launch.layout, Position.here()
    dk, dv = sums or key_outputs
    keys = keys._replace(dk=dk, dv=dv)

    def differentiate(index: Any) -> None:
        tile = Tile(launch, tables, queries, position, index)
        _begin(tile, saved, state)
        walk(tile, keys, stream, lambda visit: _accumulate(visit, saved.d_out, state))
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

    over_keys((position.turn == 0) & (position.block == 0), clear)
    loop(0, layout.tiles_per_block, differentiate)
    over_keys((position.turn == launch.grid[2] - 1) & (position.block == launch.grid[3] - 1), write)


def _begin(tile: Tile, saved: Saved, state: State) -> None:
    state.dq[...] = jnp.zeros(state.dq.shape, jnp.float32)
    for heads in (range(head, head + 1) for head in range(tile.layout.heads)):
        products = tile.load(saved.out, heads).astype(jnp.float32) * tile.load(saved.d_out, heads).astype(jnp.float32)
        delta = (products if tile.layout.length_last else products.T).sum(0, keepdims=True)
        if saved.d_lse is not None:
            delta -= tile.load_rows(saved.d_lse, heads)
        lse = tile.load_rows(saved.lse, heads)
        blind = lse == -math.inf  # every logit is then masked, and any finite shift gives weights of 0
        state.lse[:, tile.lanes(heads)] = jnp.where(blind, 0.0, lse * LOG2_E)
        state.delta[:, tile.lanes(heads)] = jnp.where(blind, 0.0, delta)


def _accumulate(visit: Visit, d_out: Ref, state: State) -> None:
    tile, keys, q = visit.tile, visit.step.keys, visit.tile.queries.q

    def score(unit: Unit) -> tuple[jax.Array, jax.Array]:
        return visit.against(keys.k, q, unit), visit.against(keys.v, d_out, unit)

    def sum_over_queries(coefficients: jax.Array, ref: Ref, unit: Unit) -> jax.Array:
        rows = tile.load(ref, unit.heads)
        return dot(rows, coefficients, 1) if visit.layout.length_last else dot(coefficients, rows)

    def add(unit: Unit, products: jax.Array, d_weights: jax.Array) -> None:
        lanes = tile.lanes(unit.heads)
        logits, slope = visit.logits(unit, products)
        weights = jnp.exp2(logits - state.lse[:, lanes])
        if visit.spec.dropout:
            d_weights = visit.dropped(unit, d_weights) * (1 / (1 - visit.spec.dropout))
        d_scores = weights * (d_weights - state.delta[:, lanes])
        d_scores = (d_scores if slope is None else d_scores * slope).astype(q.dtype)
        keys.dv[visit.index(unit)] += sum_over_queries(visit.dropped(unit, weights).astype(q.dtype), d_out, unit)
        keys.dk[visit.index(unit)] += sum_over_queries(d_scores, q, unit)
        state.dq[:, lanes] += dot(visit.load(keys.k, unit, keys_first=False), d_scores)

    staggered(visit.units(), score, add, visit.layout.lookahead)
