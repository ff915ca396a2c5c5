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
from megattn.pallas.kernel import rotary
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
    dtype, orient = (jnp.float32, launch.summed) if config.streams else (q.dtype, launch.oriented)
    shapes = [orient(x.shape[0], x.shape[1] * config.split, *x.shape[2:]) for x in (k, v)]
    results = launch.query_output(q.shape[3]), *(launch.by_keys(jax.ShapeDtypeStruct(s, dtype), 1) for s in shapes)
    whole = {place: (*q.shape[:2], *launch.plan.captured[place].shape[2:]) for place in problem.settings.trained()}
    kinds = problem.settings.captured
    d_captured = {n: launch.captured(jax.ShapeDtypeStruct(shape, jnp.float32), kinds[n]) for n, shape in whole.items()}
    zeros = [launch.by_keys(jnp.zeros(shape, dtype), 1) for shape in shapes if config.streams]
    heights = q.shape[3], *[1] * (2 + launch.relative)
    state = State(*(pltpu.VMEM((rows, config.heads * config.block_q), jnp.float32) for rows in heights))
    sums = None if config.streams else launch.key_scratch(length=k.shape[2], sums=True)
    tables, of_gains, copies = rotary.describe(launch, backward=True)
    inputs = launch.queries(), launch.keys(), saved, tables, zeros
    scratch = state, sums, launch.stream_scratch(True), copies
    d_captured, of_gains, dq, dk, dv = launch.call(
        "megattn_backward", _kernel, inputs, (d_captured, of_gains, *results), scratch, ordered=2, aliased=len(zeros)
    )

    if config.streams:
        dk, dv = (x * factor for x, factor in zip((dk, dv), _key_factors(problem), strict=True))
        dk, dv = (dk.mT, dv.mT) if config.turned_sums else (dk, dv)
    if config.split > 1:
        dk, dv = (x.reshape(*k.shape[:2], config.split, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    pairs = zip((dq, dk, dv), operands[:3], strict=True)
    dq, dk, dv = (launch.orient(dx)[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for dx, x in pairs)
    d_gains = None if of_gains.d_gains is None else of_gains.d_gains.sum((0, 1, 4))
    return Gradients(dq, dk, dv, tuple(_returned(launch, *each) for each in d_captured.items()), d_gains)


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
    launch: Launch, tables: Tables, inputs: tuple[Queries, Keys, Saved, Any, Any], outputs: Any, scratch: Any
) -> None:
    (queries, keys, saved, angles, _), (d_captured, of_gains, dq, *key_outputs) = inputs, outputs
    (state, sums, stream, copies), config, grid_index, rotator = scratch, launch.config, GridIndex.here(), None
    if launch.problem.settings.rotary is not None:
        (rotator := rotary.Rotator(launch, grid_index, queries, keys, angles, of_gains, copies)).prepare()
        queries, keys = queries._replace(q=copies.q), keys._replace(k=copies.k)
    dk, dv = sums or key_outputs
    keys = keys._replace(dk=dk, dv=dv)

    def begin(tile: Tile) -> None:
        _clear(state.dq)
        _read_statistics(tile, saved, state, range(config.heads))

    def finish(tile: Tile, heads: range) -> None:
        for head in heads:
            found = state.dq[:, tile.lanes(range(head, head + 1))] * tile.settings.scale
            if rotator is None:
                tile.store(dq, head, found)
            else:
                copies.dq[head, :, tile.columns] = found

    stages = Stages(
        lambda tile: clear_queries(tile, queries.q, saved.d_out),
        begin,
        lambda scores: _accumulate(scores, saved, state, d_captured),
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
        for ref, total, factor in [*zip(key_outputs, sums, _key_factors(launch.problem), strict=True)][bool(rotator) :]:
            if not config.turned_sums:
                ref[where] = (total[where] * factor).astype(ref.dtype)
                continue
            for one in ((head, *where[1:]) for head in range(config.kv_heads)):
                ref[one] = (total[_turned(one)] * factor).astype(ref.dtype).T

    def of_rotated_keys(head: int, span: Any) -> jax.Array:
        found = dk[head, :, span] if config.turned_sums or config.length_last else dk[head, span, :].T
        return found * launch.problem.settings.scale  # type: ignore[no-any-return]

    for place, ref in d_captured.items():
        is_new = launch.problem.settings.captured[place].along in ("query", "pair") or grid_index.query_block == 0
        pl.when(is_new)(partial(_clear, ref))
    is_last = (grid_index.q_head_block == launch.grid[2] - 1) & (grid_index.query_block == launch.grid[3] - 1)
    over_keys(grid_index.is_first, clear)
    walk(launch, partial(Tile, launch, tables, queries, grid_index), keys, stream, stages)
    over_keys(is_last, write)
    if rotator is not None:
        rotator.undo(rotator.q, lambda head, span: copies.dq[head, :, span], dq)
        pl.when(is_last)(partial(rotator.undo, rotator.k, of_rotated_keys, key_outputs[0]))


def _clear(ref: Ref) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _read_statistics(tile: Tile, saved: Saved, state: State, all_heads: range, turned_d_out: Any = None) -> None:
    """Fills lse and delta in. Given d_out as [head size, queries], it turns `out`, which is half as many bytes."""
    for heads in (range(head, head + 1) for head in all_heads):
        out = tile.load(saved.out, heads)
        if turned_d_out is None:
            products = out.astype(jnp.float32) * tile.load(saved.d_out, heads).astype(jnp.float32)
            products = products if tile.config.length_last else products.T
        else:
            own = tile.lanes(range(heads.start - all_heads.start, heads.stop - all_heads.start))
            products = out.T.astype(jnp.float32) * turned_d_out[:, own].astype(jnp.float32)
        delta = products.sum(0, keepdims=True)
        if saved.d_lse is not None:
            delta -= tile.load_rows(saved.d_lse, heads)
        lse = tile.load_rows(saved.lse, heads)
        sees_no_key = lse == -math.inf  # every logit is then masked, and any finite shift gives weights of 0
        state.lse[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, lse)
        state.delta[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, delta)
        if state.row_max is not None:
            state.row_max[:, tile.lanes(heads)] = jnp.where(sees_no_key, 0.0, tile.load_rows(saved.max_logit, heads))


def _accumulate(scores: TileScores, saved: Saved, state: State, d_captured: dict[int, Ref]) -> None:
    tile, keys, q, d_out = scores.tile, scores.key_slice.keys, scores.tile.queries.q, saved.d_out

    def score(sub_tile: SubTile) -> tuple[jax.Array, jax.Array]:
        return scores.against(keys.k, q, sub_tile), scores.against(keys.v, d_out, sub_tile)

    def sum_over_queries(coefficients: jax.Array, ref: Ref, sub_tile: SubTile) -> jax.Array:
        if scores.config.turned_sums:
            return dot(scores.turned_queries(ref, sub_tile.heads), coefficients, 1)
        rows = tile.load(ref, sub_tile.heads)
        if scores.config.length_last:
            return dot(rows, coefficients, 1)
        return dot(coefficients, rows, 1 if tile.is_turned(ref) else 0)

    def add(sub_tile: SubTile, products: jax.Array, d_weights: jax.Array) -> None:
        lanes = tile.lanes(sub_tile.heads)
        logits = scores.logits(sub_tile, products, backward=True)
        if scores.key_slice.opens(sub_tile):
            turned = scores.turned_queries(d_out, sub_tile.heads) if scores.config.turned_sums else None
            _read_statistics(tile, saved, state, sub_tile.heads, turned)
        shifted = logits.values if state.row_max is None else (logits.values - state.row_max[:, lanes]) * LOG2_E
        weights = tile.launch.problem.exp2(shifted - state.lse[:, lanes])
        if scores.settings.dropout:
            d_weights = scores.dropped(sub_tile, d_weights) * (1 / (1 - scores.settings.dropout))
        d_scores = _through_mod(scores, sub_tile, logits, weights * (d_weights - state.delta[:, lanes]), d_captured)
        d_scores = (d_scores if logits.slope is None else d_scores * logits.slope).astype(q.dtype)
        at = _turned(scores.index(sub_tile)) if scores.config.turned_sums else scores.index(sub_tile)
        keys.dv[at] += sum_over_queries(scores.dropped(sub_tile, weights).astype(q.dtype), d_out, sub_tile)
        keys.dk[at] += sum_over_queries(d_scores, q, sub_tile)
        scores.add_to_sums(sub_tile, [(state.dq, dot(scores.load(keys.k, sub_tile, keys_first=False), d_scores))])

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
