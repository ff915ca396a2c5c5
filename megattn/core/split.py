"""How a call is split over a mesh, as plain values that need neither torch nor JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from megattn.core.narrowing import KEY_BLOCK

STRATEGIES = ("all_gather", "ring", "ulysses")


@dataclass(frozen=True)
class Split:
    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]
    devices: tuple[int, ...]  # in the mesh's row-major order
    batch: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    sequence: tuple[str, ...] = ()
    strategy: str = "all_gather"
    balanced: bool = False

    def shards(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.axis_sizes[self.axis_names.index(axis)] for axis in axes])

    @property
    def head_axes(self) -> tuple[str, ...]:
        """The axes that split the heads while the kernel runs. Ulysses adds the sequence's axis, since it trades tokens
        for heads.
        """
        return self.heads + self.sequence if self.strategy == "ulysses" else self.heads

    def check(self, batch: int, heads: int) -> None:
        for count, what, axes in ((batch, "batch rows", self.batch), (heads, "query heads", self.head_axes)):
            if count % self.shards(axes):
                raise ValueError(
                    f"{count} {what} cannot be split evenly over the {self.shards(axes)} shards of mesh axes {axes}: "
                    f"use a multiple of {self.shards(axes)} {what}, or fewer shards"
                )

    def kv_copies(self, kv_heads: int) -> int:
        """Returns how often each KV head must be repeated for every shard of heads to hold whole ones."""
        return math.lcm(kv_heads, self.shards(self.head_axes)) // kv_heads

    @property
    def length_multiple(self) -> int:
        """A length must be a multiple of this to be cut into two chunks for each sequence shard."""
        return 2 * self.shards(self.sequence) * KEY_BLOCK

    def chunks(self) -> list[tuple[int, int]]:
        """Returns the two chunks of each sequence shard. Pairing an early one with a late one evens out a causal mask's
        work.
        """
        count = self.shards(self.sequence)
        return [(shard, 2 * count - 1 - shard) for shard in range(count)]

    def chunk_order(self, natural: bool) -> list[int]:
        """Returns the permutation of chunks that balances a sequence, or with `natural` the one that undoes that."""
        order = [chunk for pair in self.chunks() for chunk in pair]
        return [order.index(chunk) for chunk in range(len(order))] if natural else order

    def arrives_balanced(self, length: int) -> bool:
        """Says whether the caller's tokens are already in the order that `chunks` gives."""
        return self.balanced and self.shards(self.sequence) > 1 and length % self.length_multiple == 0

    def pieces(self, shard: int, length: int) -> tuple[range, ...]:
        """Returns the tokens that a sequence shard of a DTensor holds. The last shards may be short, or empty."""
        count = self.shards(self.sequence)
        if self.arrives_balanced(length):
            size = length // (2 * count)
            return tuple([range(chunk * size, (chunk + 1) * size) for chunk in self.chunks()[shard]])
        size = -(-length // count)
        return (range(min(shard * size, length), min((shard + 1) * size, length)),)

    def token_order(self, length: int) -> np.ndarray:
        tokens = np.arange(length)
        if not self.arrives_balanced(length):
            return tokens
        return tokens.reshape(2 * self.shards(self.sequence), -1)[self.chunk_order(natural=False)].ravel()
