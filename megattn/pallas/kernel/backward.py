"""The fused backward kernel. One walk over each tile's live keys gives all three gradients.

A tile's dq is complete when its walk ends. dk and dv are summed over all the tiles and query heads that use their KV
head, in VMEM if they fit there and otherwise in HBM.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Operands
from megattn.core.settings import LOG2_E
from megattn.formulas.derivative import chain
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel.launch import GridIndex, Keys, Launch, Queries, Ref, cleared, pad
from megattn.pallas.kernel.loops import Stages, walk
from megattn.pallas.kernel.padding import clear_queries
from megattn.pallas.kernel.scores import Logits, TileScores
from megattn.pallas.kernel.tile import SubTile, Tile, assemble, dot, loop, staggered
from megattn.pallas.plan.tables import Tables
from megattn.pallas.problem import Gradients, Problem, Saved


class State(NamedTuple):
    """A tile's state, with a column for each query of each head."""

    dq: Ref  # [D, columns]
    lse: Ref  # [1, columns], in base 2
    delta: Ref  # [1, columns]: what the softmax's derivative subtracts from each weight's cotangent
    row_max: Ref = None  # [1, columns], if lse is relative to it


def backward(problem: Problem, operands: Operands, given: Saved) -> Gradients:
    launch = Launch.prepare(problem, operands, backward=True)
    config, (q, k, v) = launch.config, launch.padded[:3]
    given = given._replace(lse=pad(given.lse, 3, config.query_block, math.inf))  # a padded query has weights of 0
    if "clearing" in problem.settings.without:
        given = given._replace(d_out=cleared(given.d_out, operands.q_ids))
    saved = given.map(lambda x, axis: launch.by_queries(x) if axis == 2 else launch.statistic(x))
    dtype = jnp.float32 if config.streams else q.dtype
    shapes = [launch.oriented(x.shape[0], x.shape[1] * config.split, *x.shape[2:]) for x in (k, v)]
    results = launch.query_output(q.shape[3]), *(launch.by_keys(jax.ShapeDtypeStruct(s, dtype), 1) for s in shapes)
    whole = {place: (*q.shape[:2], *launch.plan.captured[place].shape[2:]) for place in problem.settings.trained()}
    kinds = problem.settings.captured
    d_captured = {n: launch.captured(jax.ShapeDtypeStruct(shape, jnp.float32), kinds[n]) for n, shape in whole.items()}
    zeros = [launch.by_keys(jnp.zeros(shape, dtype), 1) for shape in shapes if config.streams]
    heights = q.shape[3], *[1] * (2 + launch.relative)
    state = State(*(pltpu.VMEM((rows, config.heads * config.block_q), jnp.float32) for rows in heights))
    sums = None if config.streams else launch.key_scratch(length=k.shape[2], dtype=jnp.float32)
    if sums and config.turned_sums:
        sums = [pltpu.VMEM(_turned(x.shape), jnp.float32) for x in sums]
    inputs, scratch = (launch.queries(), launch.keys(), saved, zeros), (state, sums, launch.stream_scratch(True))
    d_captured, dq, dk, dv = launch.call(
        "megattn_backward", _kernel, inputs, (d_captured, *results), scratch, ordered=2, aliased=len(zeros)
    )

    if config.streams:
        dk, dv = (x * factor for x, factor in zip((dk, dv), _key_factors(problem), strict=True))
    if config.split > 1:
        dk, dv = (x.reshape(*k.shape[:2], config.split, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    pairs = zip((dq, dk, dv), operands[:3], strict=True)
    dq, dk, dv = (launch.orient(dx)[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for dx, x in pairs)
    return Gradients(dq, dk, dv, tuple(_returned(launch, *each) for each in d_captured.items()))


def _returned(launch: Launch, place: int, gradient: jax.Array) -> jax.Array:
    """Turns the kernel's gradient of a captured input into one shaped like that input.

    The kernel gives each batch row and head a gradient of its own, which covers only the device's tokens.
    """

    def as_in_the_kernel(x: jax.Array) -> jax.Array:
        along = launch.problem.settings.captured[place].along
        return jnp.broadcast_to(launch.plan.held.take(launch.problem, x, along, launch.config.sheared), gradient.shape)

    return jax.vjp(as_in_the_kernel, launch.padded.captured[place])[1](gradient)[0]


def _turned(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Swaps the keys and the channels in a shape or an index of [KV heads, keys, head size]."""
    return axes[0], axes[2], axes[1]


def _key_factors(problem: Problem) -> tuple[float, float]:
    """Returns the constant factors that the kernel leaves out of its sums of dk and dv."""
    return problem.settings.scale, 1 / (1 - problem.settings.dropout)


def _kernel(
    launch: Launch, tables: Tables, inputs: tuple[Queries, Keys, Saved, Any], outputs: Any, scratch: Any
) -> None:
    (queries, keys, saved, _), (d_captured, dq, *key_outputs), (state, sums, stream) = inputs, outputs, scratch
    config, grid_index = launch.config, GridIndex.here()
    dk, dv = sums or key_outputs
    keys = keys._replace(dk=dk, dv=dv)

    def finish(tile: Tile) -> None:
        for head in range(config.heads):
            tile.store(dq, head, state.dq[:, tile.lanes(range(head, head + 1))] * tile.settings.scale)

    stages = Stages(
        lambda tile: clear_queries(tile, queries.q, saved.d_out),
        lambda tile: _begin(tile, saved, state),
        lambda scores: _accumulate(scores, saved.d_out, state, d_captured),
        finish,
    )

    def over_keys(when: jax.Array, action: Any) -> None:
        length = launch.padded.k.shape[2]
        size = math.gcd(length, 4 * KEY_BLOCK)

        def on_slice(index: Any) -> None:
            start = index * size if isinstance(index, int) else pl.multiple_of(index * size, size)
            action(launch.oriented(slice(None), pl.ds(start, size), slice(None)))

        if not config.streams:
            pl.when(when)(lambda: loop(0, length // size, on_slice))

    def clear(where: Any) -> None:
        where = _turned(where) if config.turned_sums else where
        for ref in sums:
            ref[where] = jnp.zeros(ref.at[where].shape, ref.dtype)

    def write(where: Any) -> None:
        for ref, total, factor in zip(key_outputs, sums, _key_factors(launch.problem), strict=True):
            if not config.turned_sums:
                ref[where] = (total[where] * factor).astype(ref.dtype)
                continue
            for one in ((head, *where[1:]) for head in range(config.kv_heads)):
                ref[one] = (total[_turned(one)] * factor).astype(ref.dtype).T

    for place, ref in d_captured.items():
        is_new = launch.problem.settings.captured[place].along in ("query", "pair") or grid_index.query_block == 0
        pl.when(is_new)(partial(_clear, ref))
    over_keys((grid_index.q_head_block == 0) & (grid_index.query_block == 0), clear)
    walk(launch, partial(Tile, launch, tables, queries, grid_index), keys, stream, stages)
    over_keys((grid_index.q_head_block == launch.grid[2] - 1) & (grid_index.query_block == launch.grid[3] - 1), write)


def _clear(ref: Ref) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _begin(tile: Tile, saved: Saved, state: State) -> None:
    _clear(state.dq)
    for heads in (range(head, head + 1) for head in range(tile.config.heads)):
        products = tile.load(saved.out, heads).astype(jnp.float32) * tile.load(saved.d_out, heads).astype(jnp.float32)
        delta = (products if tile.config.length_last else products.T).sum(0, keepdims=True)
        if saved.d_lse is not None:
            delta -= tile.load_rows(saved.d_lse, heads)
        lse = tile.load_rows(saved.lse, heads)
        sees_no_key = lse == -math.inf  # every logit is then masked, and any finite shift gives weights of 0
        state.lse[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, lse)
        state.delta[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, delta)
        if state.row_max is not None:
            state.row_max[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, tile.load_rows(saved.max_logit, heads))


def _accumulate(scores: TileScores, d_out: Ref, state: State, d_captured: dict[int, Ref]) -> None:
    tile, keys, q = scores.tile, scores.key_slice.keys, scores.tile.queries.q

    def score(sub_tile: SubTile) -> tuple[jax.Array, jax.Array]:
        return scores.against(keys.k, q, sub_tile), scores.against(keys.v, d_out, sub_tile)

    def sum_over_queries(coefficients: jax.Array, ref: Ref, sub_tile: SubTile) -> jax.Array:
        if scores.config.turned_sums:
            return dot(scores.turned_queries(ref, sub_tile.heads), coefficients, 1)
        rows = tile.load(ref, sub_tile.heads)
        return dot(rows, coefficients, 1) if scores.config.length_last else dot(coefficients, rows)

    def add(sub_tile: SubTile, products: jax.Array, d_weights: jax.Array) -> None:
        lanes = tile.lanes(sub_tile.heads)
        logits = scores.logits(sub_tile, products, backward=True)
        shifted = logits.values if state.row_max is None else (logits.values - state.row_max[:, lanes]) * LOG2_E
        weights = jnp.exp2(shifted - state.lse[:, lanes])
        if scores.settings.dropout:
            d_weights = scores.dropped(sub_tile, d_weights) * (1 / (1 - scores.settings.dropout))
        d_scores = _through_mod(scores, sub_tile, logits, weights * (d_weights - state.delta[:, lanes]), d_captured)
        d_scores = (d_scores if logits.slope is None else d_scores * logits.slope).astype(q.dtype)
        at = _turned(scores.index(sub_tile)) if scores.config.turned_sums else scores.index(sub_tile)
        keys.dv[at] += sum_over_queries(scores.dropped(sub_tile, weights).astype(q.dtype), d_out, sub_tile)
        keys.dk[at] += sum_over_queries(d_scores, q, sub_tile)
        state.dq[:, lanes] += dot(scores.load(keys.k, sub_tile, keys_first=False), d_scores)

    staggered(scores.sub_tiles(), score, add, scores.config.lookahead)


def _through_mod(
    scores: TileScores, sub_tile: SubTile, logits: Logits, d_scores: jax.Array, d_captured: dict[int, Ref]
) -> jax.Array:
    """Adds to the captured inputs' gradients, and returns the cotangent of the score that the score_mod took."""

    def through_piece(start: int, head: int) -> jax.Array:
        cotangent, modified = scores.piece(sub_tile, d_scores, start, head), logits.modified[start, head]
        for place, slope in modified.by_captured.items():
            along = scores.settings.captured[place].along
            scores.add_to_captured(d_captured[place], along, start, head, chain(cotangent, slope, JAX))
        return chain(cotangent, modified.by_score, JAX)

    return assemble(sub_tile, sub_tile.heads, through_piece) if logits.modified else d_scores
