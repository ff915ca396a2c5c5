"""Ring attention. The keys travel round the sequence shards, so that a device never holds all of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megattn.core.operands import Operands
from megattn.core.split import live_hops
from megattn.pallas.merging import merged
from megattn.pallas.passes import backward, forward
from megattn.pallas.problem import Gradients, Outputs, Problem, Saved
from megattn.pallas.sharded.context import Context


class Ring(Context):
    """At hop h, shard i has the keys of shard i - h.

    A hop that the mask rules out for every shard is never made. In any other, a shard that can see nothing has empty
    tables and visits no tile. Skipping its kernel with a conditional would stop XLA from overlapping the transfers.
    """

    def forward(self, operands: Operands) -> Outputs:
        problem, balanced = self._spread(operands)
        kernel, relative = jax.jit(partial(forward, problem)), problem.settings.has_relative_lse(operands.q.dtype)

        def take(total: Outputs | None, here: Operands, _: int) -> Outputs:
            part = kernel(here)
            return part._replace(out=part.out.astype(jnp.float32)) if total is None else merged(total, part, relative)

        total, _ = self._circle(problem, balanced, take)
        total = total._replace(out=total.out.astype(operands.q.dtype))
        return total.map(partial(self.exchange, operands.mesh_position[2], problem.q_len, back=True))

    def backward(self, operands: Operands, saved: Saved) -> Gradients:
        problem, balanced = self._spread(operands)
        balance = partial(self.exchange, operands.mesh_position[2])
        saved = saved.map(partial(balance, problem.q_len))
        kernel = jax.jit(partial(backward, problem))

        def take(total: Gradients | None, here: Operands, moved: int) -> Gradients:
            part = jax.tree.map(lambda x: x.astype(jnp.float32), kernel(here, saved))
            if total is None:
                return part
            dk, dv = self._shift((total.k, total.v), moved)  # they follow their keys while the kernel runs
            return jax.tree.map(jnp.add, total._replace(k=dk, v=dv), part)

        total, last_hop = self._circle(problem, balanced, take)
        dq, dk, dv = (x.astype(operands.q.dtype) for x in total[:3])
        dk, dv = (balance(problem.k_len, x, 2, back=True) for x in self._shift((dk, dv), -last_hop))
        return Gradients(balance(problem.q_len, dq, 2, back=True), dk, dv, total.captured)

    def _spread(self, operands: Operands) -> tuple[Problem, Operands]:
        balance = partial(self.exchange, operands.mesh_position[2])
        operands = operands.map_queries(partial(balance, self.problem.q_len))
        return self.problem.spread(self.split), operands.map_keys(partial(balance, self.problem.k_len))

    def _circle(self, problem: Problem, here: Operands, take: Callable[..., Any]) -> tuple[Any, int]:
        """Folds `take(total, operands, shards moved since the last hop)` over the hops. Returns the total and the last
        hop.
        """
        queries, keys = zip(*problem.places[: self.shards], strict=True)
        hops = live_hops(problem.settings.mask, problem.heads, problem.k_len - problem.q_len, queries, keys)
        distances = np.diff([0, *hops, hops[-1]]).tolist()

        def make_hop(moved: int, onward: int, hop: Any, state: tuple[Operands, Any]) -> tuple[Operands, Any]:
            here, total = state
            k, v, k_ids = self._shift((here.k, here.v, here.k_ids), onward)  # independent of the kernel, so overlapped
            total = take(total, here._replace(mesh_position=here.mesh_position.at[2].add(hop * self.shards)), moved)
            return here._replace(k=k, v=v, k_ids=k_ids), total

        # Hops of equal distance form a loop. It compiles once, and XLA cannot run ahead and hold every shard's keys.
        state = here, None
        for moves, alike in groupby(range(len(hops)), lambda index: distances[index : index + 2]):
            first, *rest = (hops[index] for index in alike)
            if rest and moves[0] == 1:
                state = lax.fori_loop(first, rest[-1] + 1, partial(make_hop, *moves), state)
            else:
                for hop in (first, *rest):
                    state = make_hop(moves[0], moves[1], hop, state)
        return state[1], hops[-1]

    def _shift(self, arrays: Any, distance: int) -> Any:
        routes = [(shard, (shard + distance) % self.shards) for shard in range(self.shards)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis, routes), arrays) if distance else arrays
