"""Context parallelism: how the queries of one sequence shard meet the keys of all. This runs in a manual region.

In natural order a shard arrives with two neighbouring chunks of the sequence, and trades them for an early and a late
one. In balanced order it arrives with the chunks of `Split.chunks`, and keeps them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from megattn.core.operands import Operands
from megattn.core.split import Split
from megattn.pallas.passes import backward, forward
from megattn.pallas.problem import Gradients, Outputs, Problem, Saved


@dataclass(frozen=True)
class Local:
    """A device that holds the whole sequence."""

    problem: Problem
    split: Split

    def forward(self, operands: Operands) -> Outputs:
        return forward(self.problem, operands)

    def backward(self, operands: Operands, saved: Saved) -> Gradients:
        return backward(self.problem, operands, saved)


class Context(Local):
    """The exchanges of data from which the strategies are built.

    `length` is always the length of the caller's sequence, which decides in what order the tokens arrive.
    """

    @property
    def axis(self) -> str:
        return self.split.sequence[0]

    @property
    def shards(self) -> int:
        return self.split.shards(self.split.sequence)

    def exchange(self, shard: jax.Array, length: int, x: jax.Array, axis: int, back: bool = False) -> jax.Array:
        """Takes a shard from the caller's order to the balanced one, or back.

        In either order a shard has one even and one odd chunk, so each kind moves in one permutation.
        """
        if self.split.arrives_balanced(length):
            return x
        holder = {chunk: index for index, pair in enumerate(self.split.chunks(length)) for chunk in pair}

        def swap_on_odd_shards(first: jax.Array, second: jax.Array) -> list[jax.Array]:
            return [jnp.where(shard % 2 == 0, first, second), jnp.where(shard % 2 == 0, second, first)]

        def send(half: jax.Array, parity: int) -> jax.Array:
            routes = [(index, holder[2 * index + parity]) for index in range(self.shards)]
            return lax.ppermute(half, self.axis, [route[::-1] if back else route for route in routes])

        halves = jnp.split(x, 2, axis)
        if back:
            return jnp.concatenate(list(map(send, swap_on_odd_shards(*halves), range(2))), axis)
        return jnp.concatenate(swap_on_odd_shards(*map(send, halves, range(2))), axis)

    def sort(self, length: int, x: jax.Array, axis: int, back: bool = False) -> jax.Array:
        """Takes a whole sequence from the caller's order to the natural one, or back."""
        if not self.split.arrives_balanced(length):
            return x
        order = self.split.chunk_order(length, natural=not back)
        chunks = jnp.split(x, len(order), axis)
        return jnp.concatenate([chunks[index] for index in order], axis)

    def gather(self, length: int, x: jax.Array, axis: int) -> jax.Array:
        return self.sort(length, lax.all_gather(x, self.axis, axis=axis, tiled=True), axis)


class AllGather(Context):
    """Each shard takes balanced queries, and gathers all keys."""

    def forward(self, operands: Operands) -> Outputs:
        balance = partial(self.exchange, operands.mesh_position[2], self.problem.q_len)
        return forward(*self._spread(operands)).map(partial(balance, back=True))

    def backward(self, operands: Operands, saved: Saved) -> Gradients:
        balance = partial(self.exchange, operands.mesh_position[2], self.problem.q_len)
        dq, *gathered, captured, _ = backward(*self._spread(operands), saved.map(balance))
        whole = (self.sort(self.problem.k_len, x, 2, back=True).astype(jnp.float32) for x in gathered)
        dk, dv = (lax.psum_scatter(x, self.axis, scatter_dimension=2, tiled=True) for x in whole)
        return Gradients(balance(dq, 2, back=True), dk, dv, captured)

    def _spread(self, operands: Operands) -> tuple[Problem, Operands]:
        operands = operands.map_queries(partial(self.exchange, operands.mesh_position[2], self.problem.q_len))
        return self.problem.spread(self.split), operands.map_keys(partial(self.gather, self.problem.k_len))


class Ulysses(Context):
    """Each shard trades its part of the sequence, for all heads, against the whole sequence for some heads."""

    def forward(self, operands: Operands) -> Outputs:
        return forward(self.problem, self._spread(operands)).map(partial(self._to_tokens, self.problem.q_len))

    def backward(self, operands: Operands, saved: Saved) -> Gradients:
        q_len, k_len = self.problem.q_len, self.problem.k_len
        found = backward(self.problem, self._spread(operands), saved.map(partial(self._to_heads, q_len)))
        dq, dk, dv = (self._to_tokens(length, x, 2) for length, x in zip((q_len, k_len, k_len), found[:3], strict=True))
        return Gradients(dq, dk, dv, found.captured)

    def _spread(self, operands: Operands) -> Operands:
        def move(length: int, x: jax.Array, axis: int) -> jax.Array:
            return (self._to_heads if x.ndim == 4 else self.gather)(length, x, axis)  # ids have no heads

        operands = operands.map_queries(partial(move, self.problem.q_len)).map_keys(partial(move, self.problem.k_len))
        first_row, first_head, shard = operands.mesh_position
        return operands._replace(
            mesh_position=jnp.stack([first_row, first_head + shard * operands.q.shape[1], shard * 0])
        )

    def _to_heads(self, length: int, x: jax.Array, axis: int) -> jax.Array:
        return self.sort(length, lax.all_to_all(x, self.axis, 1, axis, tiled=True), axis)

    def _to_tokens(self, length: int, x: jax.Array, axis: int) -> jax.Array:
        return lax.all_to_all(self.sort(length, x, axis, back=True), self.axis, axis, 1, tiled=True)
