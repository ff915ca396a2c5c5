"""Ring attention: the keys go round the sequence shards, so that none holds more than two shards' worth."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megattn.pallas._backward import backward
from megattn.pallas._context import Context
from megattn.pallas._forward import forward
from megattn.pallas._plan import document_ranges
from megattn.pallas._problem import Gradients, Operands, Outputs, Place, Problem, Saved
from megattn.schedule import Axis, schedule


class Ring(Context):
    """At hop h, shard i has the keys of shard i - h. A hop that the mask rules out for every shard is never made."""

    def forward(self, operands: Operands) -> Outputs:
        problem, balanced = self._spread(operands)
        nothing = jnp.full((*balanced.q.shape[:2], 1, balanced.q.shape[2]), -math.inf)
        out = jnp.zeros((*balanced.q.shape[:3], balanced.v.shape[3]), jnp.float32)
        total = Outputs(out, nothing, nothing if problem.spec.needs_max else None)
        kernel = jax.jit(partial(forward, problem))

        def take(total: Outputs, here: Operands, live: jax.Array, _: int) -> Outputs:
            merged: Outputs = lax.cond(live, lambda total: _merge(total, kernel(here)), lambda total: total, total)
            return merged

        total, _ = self._circle(problem, balanced, total, take)
        total = total._replace(out=total.out.astype(operands.q.dtype))
        return total.map(partial(self.exchange, operands.shard[2], problem.q_len, back=True))

    def backward(self, operands: Operands, saved: Saved) -> Gradients:
        problem, balanced = self._spread(operands)
        balance = partial(self.exchange, operands.shard[2])
        saved = saved.map(partial(balance, problem.q_len))
        kernel = jax.jit(partial(backward, problem))

        def take(total: Gradients, here: Operands, live: jax.Array, moved: int) -> Gradients:
            def work(dq: jax.Array) -> Gradients:
                part = kernel(here, saved)
                return part._replace(q=dq + part.q)

            # The sums of dk and dv follow their keys, and travel while the kernel runs.
            dk, dv = self._shift((total.k, total.v), moved)
            part = lax.cond(
                live, work, lambda dq: Gradients(dq, jnp.zeros_like(here.k), jnp.zeros_like(here.v)), total.q
            )
            return Gradients(part.q, dk + part.k, dv + part.v)

        zeros = Gradients(*(jnp.zeros(x.shape, jnp.float32) for x in balanced[:3]))
        total, last_hop = self._circle(problem, balanced, zeros, take)
        dq, dk, dv = (x.astype(operands.q.dtype) for x in total)
        dk, dv = (balance(problem.k_len, x, 2, back=True) for x in self._shift((dk, dv), -last_hop))
        return Gradients(balance(problem.q_len, dq, 2, back=True), dk, dv)

    def _spread(self, operands: Operands) -> tuple[Problem, Operands]:
        balance, count = partial(self.exchange, operands.shard[2]), self.shards
        operands = operands.map_queries(partial(balance, self.problem.q_len)).map_keys(
            partial(balance, self.problem.k_len)
        )
        places = tuple(
            Place(self.pieces(shard, operands.q.shape[2]), self.pieces((shard - hop) % count, operands.k.shape[2]))
            for hop in range(count)
            for shard in range(count)
        )
        return replace(self.problem, places=places), operands

    def _circle(self, problem: Problem, here: Operands, total: Any, take: Callable[..., Any]) -> tuple[Any, int]:
        """Folds `take(total, operands, live, shards moved since the last hop)` over the hops, and gives the last."""
        pairs = np.array([_live_pieces(problem, place) for place in problem.places]).reshape(self.shards, -1, 2, 2)
        hops = [hop for hop in range(self.shards) if hop == 0 or pairs[hop].any()]
        shard = here.shard[2]
        for before, hop, after in zip([0, *hops], hops, [*hops[1:], hops[-1]], strict=False):
            arriving = self._shift((here.k, here.v, here.k_ids), after - hop)  # sent first, to overlap the kernel
            live = jnp.any(jnp.asarray(pairs[hop])[shard] & _sharing_documents(here))
            total = take(
                total, here._replace(shard=here.shard.at[2].set(hop * self.shards + shard)), live, hop - before
            )
            # Without the barrier XLA could run ahead with the transfers, and hold every shard's keys at once.
            (k, v, k_ids), total = lax.optimization_barrier((arriving, total))
            here = here._replace(k=k, v=v, k_ids=k_ids)
        return total, hops[-1]

    def _shift(self, arrays: Any, distance: int) -> Any:
        routes = [(shard, (shard + distance) % self.shards) for shard in range(self.shards)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis, routes), arrays) if distance else arrays


def _live_pieces(problem: Problem, place: Place) -> np.ndarray:
    """Whether the mask lets each piece of queries see anything of each piece of keys."""
    mask, live = problem.spec.mask, np.zeros((2, 2), bool)
    heads = range(problem.heads if mask is not None and mask._varies_by_head() else 1)
    axes = (Axis(pieces, len(pieces[0])) for pieces in place)
    offsets, runs = schedule(mask, *axes, problem.k_len - problem.q_len, heads)
    for row, (start, stop, _, _) in zip(np.repeat(range(2), np.diff(offsets)), runs, strict=True):
        live[row, start:stop] = True
    return live


def _sharing_documents(operands: Operands) -> jax.Array | bool:
    """Whether each piece of queries can share a document with each piece of keys, in any batch row."""
    if operands.q_ids is None or operands.k_ids is None:
        return True
    sizes = (ids.shape[2] // 2 for ids in (operands.q_ids, operands.k_ids))
    start, stop = document_ranges(operands.q_ids, operands.k_ids, *sizes)[:2, ..., None]
    return ((start <= jnp.arange(2)) & (jnp.arange(2) < stop)).any(0)


def _merge(total: Outputs, part: Outputs) -> Outputs:
    """The attention over two sets of keys, from that over each."""
    lse = jnp.logaddexp(total.lse, part.lse)
    shift = jnp.where(lse == -math.inf, 0.0, lse)
    out = total.out * jnp.exp(total.lse - shift).mT + part.out * jnp.exp(part.lse - shift).mT
    if total.max_logit is None or part.max_logit is None:
        return Outputs(out, lse, None)
    return Outputs(out, lse, jnp.maximum(total.max_logit, part.max_logit))
