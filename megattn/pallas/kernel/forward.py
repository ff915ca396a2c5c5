"""The forward kernel: an online softmax over each tile's live keys."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from megattn.core.operands import Operands
from megattn.core.settings import LOG2_E
from megattn.pallas.kernel import rotary
from megattn.pallas.kernel.launch import GridIndex, Keys, Launch, Queries, Ref, unfold
from megattn.pallas.kernel.loops import Stages, walk
from megattn.pallas.kernel.padding import clear_queries
from megattn.pallas.kernel.scores import TileScores
from megattn.pallas.kernel.tile import SubTile, Tile, dot, staggered
from megattn.pallas.plan.kernel_config import HEAD_MULTIPLE
from megattn.pallas.plan.tables import Tables
from megattn.pallas.problem import Outputs, Problem

_SUBLANES = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a row with no key yet subtracts no infinity


class Sums(NamedTuple):
    """A tile's running state, with a column for each query of each head."""

    out: Ref  # [Dv, columns]. With `ones_under_values`, each further row holds the sum of the weights.
    weight: Ref  # [8, columns], or None in that case. The sublanes are added up once, at the end.
    row_max: Ref  # [1, columns], or None


def forward(problem: Problem, operands: Operands) -> Outputs:
    launch = Launch.prepare(problem, operands, backward=False)
    columns, size = launch.config.heads * launch.config.block_q, launch.padded.v.shape[3]
    ones = launch.config.ones_under_values
    sums = Sums(
        pltpu.VMEM((size + ones * HEAD_MULTIPLE, columns), jnp.float32),
        None if ones else pltpu.VMEM((_SUBLANES, columns), jnp.float32),
        pltpu.VMEM((1, columns), jnp.float32) if problem.settings.tracks_row_max() else None,
    )
    returns_max = problem.settings.returns_max(operands.q.dtype)
    outputs = launch.query_output(size), launch.statistic(), launch.statistic() if returns_max else None
    tables, _, copies = rotary.describe(launch, backward=False)
    inputs, scratch = (launch.queries(), launch.keys(), tables), (sums, launch.stream_scratch(backward=False), copies)
    ordered = 0 if problem.settings.rotary is None else 2  # A KV head's first step rotates the keys for the others.
    out, lse, max_logit = launch.call("megattn_forward", _kernel, inputs, outputs, scratch, ordered=ordered)

    q_len = operands.q.shape[2]
    out = unfold(launch.orient(out), launch.config)[:, :, :q_len, : operands.v.shape[3]].astype(operands.q.dtype)

    def statistic(x: jax.Array) -> jax.Array:
        return (unfold(x.mT, launch.config).mT if launch.config.fold_stride else x)[..., :q_len]

    return Outputs(out, statistic(lse), None if max_logit is None else statistic(max_logit))


def _kernel(launch: Launch, tables: Tables, inputs: tuple[Queries, Keys, Any], outputs: Any, scratch: Any) -> None:
    (queries, keys, angles), (sums, stream, copies), grid_index = inputs, scratch, GridIndex.here()
    if launch.problem.settings.rotary is not None:
        rotary.Rotator(launch, grid_index, queries, keys, angles, copies).prepare()
        queries, keys = queries._replace(q=copies.q), keys._replace(k=copies.k)

    def begin(_: Tile) -> None:
        for ref, start in zip(sums, (0, 0, _LOWEST), strict=True):
            if ref is not None:
                ref[...] = jnp.full(ref.shape, start, ref.dtype)

    def finish(tile: Tile, heads: range) -> None:
        for head in heads:
            _finish(tile, head, sums, *outputs)

    stages = Stages(lambda tile: clear_queries(tile, queries.q), begin, partial(_accumulate, sums=sums), finish)
    walk(launch, partial(Tile, launch, tables, queries, grid_index), keys, stream, stages)


def _accumulate(scores: TileScores, sums: Sums) -> None:
    tile, key_slice, launch = scores.tile, scores.key_slice, scores.tile.launch
    row_maxima: dict[range, jax.Array] = {}

    def exp(difference: jax.Array) -> jax.Array:
        return launch.problem.exp2(launch.in_base_2(difference))

    def score(sub_tile: SubTile) -> tuple[jax.Array, Any, Any]:
        logits = scores.logits(sub_tile, scores.against(key_slice.keys.k, tile.queries.q, sub_tile)).values
        if sums.row_max is None:
            return logits, None, None
        old: Any = _LOWEST if key_slice.opens(sub_tile) else row_maxima.get(sub_tile.heads)
        old = sums.row_max[:, tile.lanes(sub_tile.heads)] if old is None else old
        row_maxima[sub_tile.heads] = jnp.maximum(old, logits.max(0, keepdims=True))
        return logits, old, row_maxima[sub_tile.heads]

    def add(sub_tile: SubTile, logits: jax.Array, old_max: Any, row_max: Any) -> None:
        weights = launch.problem.exp2(logits) if row_max is None else exp(logits - row_max)
        values = scores.load(key_slice.keys.v, sub_tile, keys_first=False)
        terms = []
        if sums.weight is None:
            values = jnp.concatenate([values, jnp.ones((HEAD_MULTIPLE, values.shape[1]), values.dtype)])
        else:
            terms.append((sums.weight, weights.reshape(-1, _SUBLANES, weights.shape[1]).sum(0)))
        terms.append((sums.out, dot(values, scores.dropped(sub_tile, weights).astype(values.dtype))))
        scores.add_to_sums(sub_tile, terms, None if row_max is None else exp(old_max - row_max))

    staggered(scores.sub_tiles(), score, add, scores.config.lookahead)
    for heads, row_max in row_maxima.items():
        sums.row_max[:, tile.lanes(heads)] = row_max


def _finish(tile: Tile, head: int, sums: Sums, out: Ref, lse: Ref, max_logit: Ref | None) -> None:
    lanes = tile.lanes(range(head, head + 1))
    size = tile.launch.padded.v.shape[3]
    weight = sums.out[size : size + 1, lanes] if sums.weight is None else sums.weight[:, lanes].sum(0, keepdims=True)
    sees_no_key = weight == 0
    row_max, relative = 0.0 if sums.row_max is None else sums.row_max[:, lanes], tile.launch.relative
    factor = 1 / (1 - tile.settings.dropout) / jnp.where(sees_no_key, 1.0, weight)
    tile.store(out, head, sums.out[:size, lanes] * factor)
    log_weight = jnp.log(weight) * LOG2_E
    lse[head, :, tile.columns] = jnp.where(sees_no_key, -math.inf, log_weight if relative else row_max + log_weight)
    if max_logit is not None:
        max_logit[head, :, tile.columns] = jnp.where(
            sees_no_key, -math.inf, row_max if relative else row_max * (1 / LOG2_E)
        )
