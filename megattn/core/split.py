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
        """The axes that split the heads while the kernel runs. Ulysses trades the sequence's axis for heads."""
        return self.heads + self.sequence if self.strategy == "ulysses" else self.heads

    def check(self, batch: int, heads: int) -> None:
        for count, what, axes in ((batch, "batch rows", self.batch), (heads, "query heads", self.head_axes)):
            if count % self.shards(axes):
                raise ValueError(
                    f"{count} {what} cannot be split evenly over the {self.shards(axes)} shards of mesh axes {axes}: "
                    f"use a multiple of {self.shards(axes)} {what}, or fewer shards"
                )

    def kv_copies(self, kv_heads: int) -> int:
        """How often each KV head is repeated so that every shard of heads holds whole ones."""
        return math.lcm(kv_heads, self.shards(self.head_axes)) // kv_heads

    @property
    def length_multiple(self) -> int:
        """The lengths that can be cut into two chunks for each sequence shard."""
        return 2 * self.shards(self.sequence) * KEY_BLOCK

    def chunks(self) -> list[tuple[int, int]]:
        """The two chunks of each sequence shard. An early and a late one even out a causal mask's work."""
        count = self.shards(self.sequence)
        return [(shard, 2 * count - 1 - shard) for shard in range(count)]

    def arrives_balanced(self, length: int) -> bool:
        """Whether the caller's tokens are in the order of `chunks`."""
        return self.balanced and self.shards(self.sequence) > 1 and length % self.length_multiple == 0

    def token_order(self, length: int) -> np.ndarray:
        tokens = np.arange(length)
        if not self.arrives_balanced(length):
            return tokens
        return tokens.reshape(2 * self.shards(self.sequence), -1)[np.ravel(self.chunks())].ravel()
