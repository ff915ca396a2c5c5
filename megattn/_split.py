"""How a call is split over a mesh, as plain values that need neither torch nor JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]
    devices: tuple[int, ...]  # in the mesh's row-major order
    batch: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()

    def shards(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.axis_sizes[self.axis_names.index(axis)] for axis in axes])

    def check(self, batch: int, heads: int) -> None:
        for count, what, axes in ((batch, "batch rows", self.batch), (heads, "query heads", self.heads)):
            if count % self.shards(axes):
                raise ValueError(
                    f"{count} {what} cannot be split evenly over the {self.shards(axes)} shards of mesh axes {axes}: "
                    f"use a multiple of {self.shards(axes)} {what}, or fewer shards"
                )

    def kv_copies(self, kv_heads: int) -> int:
        """How often each KV head is repeated so that every shard of heads holds whole ones."""
        return math.lcm(kv_heads, self.shards(self.heads)) // kv_heads
