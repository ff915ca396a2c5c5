"""The forward kernel: an online softmax over each tile's live keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from megattn.pallas.kernel.launch import Keys, Launch, Queries, Ref
from megattn.pallas.kernel.loops import loop, walk
from megattn.pallas.kernel.scores import Visit
from megattn.pallas.kernel.tile import LOG2_E, Position, Tile, Unit, dot, staggered
from megattn.pallas.plan.tables import Tables
from megattn.pallas.problem import Operands, Outputs, Problem

_SUBLANES = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a row with no key yet subtracts no infinity


class Sums(NamedTuple):
    """A tile's running state, with a column for each query of each head."""

    out: Ref  # [Dv, columns]
    weight: Ref  # [8, columns]: the sublanes are added up once, at the end
    peak: Ref  # [1, columns], or None


def forward(problem: Problem, operands: Operands) -> Outputs:
    launch = Launch.prepare(problem, operands, backward=False)
    columns, size = launch.layout.heads * launch.layout.tile, launch.padded.v.shape[3]
    sums = Sums(
        pltpu.VMEM((size, columns), jnp.float32),
        pltpu.VMEM((_SUBLANES, columns), jnp.float32),
        pltpu.VMEM((1, columns), jnp.float32) if problem.spec.tracks_peak else None,
    )
    outputs = launch.query_output(size), launch.statistic(), launch.statistic() if problem.spec.needs_max else None
    inputs, scratch = (launch.queries(), launch.keys()), (sums, launch.stream_scratch(backward=False))
    out, lse, max_logit = launch.call("megattn_forward", _kernel, inputs, outputs, scratch, ordered=0)

    q_len = operands.q.shape[2]
    out = launch.orient(out)[:, :, :q_len, : operands.v.shape[3]].astype(operands.q.dtype)
    return Outputs(out, lse[..., :q_len], None if max_logit is None else max_logit[..., :q_len])


def _kernel(launch: Launch, tables: Tables, inputs: tuple[Queries, Keys], outputs: Any, scratch: Any) -> None:
    (queries, keys), (sums, stream), position = inputs, scratch, Position.here()

    def attend(index: Any) -> None:
        tile = Tile(launch, tables, queries, position, index)
        for ref, start in zip(sums, (0, 0, _LOWEST), strict=True):
            if ref is not None:
                ref[...] = jnp.full(ref.shape, start, ref.dtype)
        walk(tile, keys, stream, lambda visit: _accumulate(visit, sums))
        for head in range(launch.layout.heads):
            _finish(tile, head, sums, *outputs)

    loop(0, launch.layout.tiles_per_block, attend)


def _accumulate(visit: Visit, sums: Sums) -> None:
    tile, keys = visit.tile, visit.step.keys
    peaks: dict[range, jax.Array] = {}

    def score(unit: Unit) -> tuple[jax.Array, Any, Any]:
        logits = visit.logits(unit, visit.against(keys.k, tile.queries.q, unit)).values
        if sums.peak is None:
            return logits, None, None
        old = peaks[unit.heads] if unit.heads in peaks else sums.peak[:, tile.lanes(unit.heads)]
        peaks[unit.heads] = jnp.maximum(old, logits.max(0, keepdims=True))
        return logits, old, peaks[unit.heads]

    def add(unit: Unit, logits: jax.Array, old_peak: Any, peak: Any) -> None:
        weights = jnp.exp2(logits if peak is None else logits - peak)
        values = visit.load(keys.v, unit, keys_first=False)
        weight = weights.reshape(-1, _SUBLANES, weights.shape[1]).sum(0)
        out = dot(values, visit.dropped(unit, weights).astype(values.dtype))
        lanes, decay = tile.lanes(unit.heads), None if peak is None else jnp.exp2(old_peak - peak)
        for ref, term in ((sums.weight, weight), (sums.out, out)):
            ref[:, lanes] = term + (ref[:, lanes] if decay is None else ref[:, lanes] * decay)

    staggered(visit.units(), score, add, visit.layout.lookahead)
    for heads, peak in peaks.items():
        sums.peak[:, tile.lanes(heads)] = peak


def _finish(tile: Tile, head: int, sums: Sums, out: Ref, lse: Ref, max_logit: Ref | None) -> None:
    lanes = tile.lanes(range(head, head + 1))
    weight = sums.weight[:, lanes].sum(0, keepdims=True)
    blind = weight == 0
    peak = 0.0 if sums.peak is None else sums.peak[:, lanes] * (1 / LOG2_E)
    tile.store(out, head, sums.out[:, lanes] * (1 / (1 - tile.spec.dropout) / jnp.where(blind, 1.0, weight)))
    lse[head, :, tile.columns] = jnp.where(blind, -math.inf, peak + jnp.log(weight))
    if max_logit is not None:
        max_logit[head, :, tile.columns] = jnp.where(blind, -math.inf, peak)
