"""How a call is split over a mesh, and which hops a ring must make. These are plain values, free of torch and JAX."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from megattn.common.fields import Rule
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.schedule import CACHE_SIZE, Axis, schedule
from megattn.masks import Mask
from megattn.masks.queries import distinct_heads

STRATEGIES = ("all_gather", "ring", "ulysses")
ChunkSize = Annotated[int, Rule(lambda x: x > 0 and x % KEY_BLOCK == 0, f"a positive multiple of {KEY_BLOCK}")]
Pieces = tuple[range, ...]  # the tokens of one shard; if there are several pieces, they are equally long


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
    chunk_size: int | None = None

    def shards(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.axis_sizes[self.axis_names.index(axis)] for axis in axes])

    def index(self, axes: tuple[str, ...], coordinate: Callable[[str], int]) -> int:
        """Returns a device's number among the shards of these axes. A DTensor nests its axes in the mesh's order."""
        index = 0
        for axis, size in zip(self.axis_names, self.axis_sizes, strict=True):
            if axis in axes:
                index = index * size + coordinate(axis)
        return index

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
        """A length must be a multiple of this to be cut into two chunks or more for each sequence shard."""
        return 2 * self.shards(self.sequence) * KEY_BLOCK

    def chunks(self, length: int) -> list[tuple[int, ...]]:
        """Returns the chunks of each sequence shard, which are dealt out back and forth.

        One round, of an early chunk and a late one, evens out a causal mask's work. More rounds also spread each long
        document over the shards.
        """
        count, rounds = self.shards(self.sequence), 1
        if self.chunk_size is not None and self.arrives_balanced(length):
            most = length // (2 * count * self.chunk_size)
            rounds = max([1] + [n for n in range(2, most + 1) if length // self.length_multiple % n == 0])
        firsts = range(0, 2 * count * rounds, 2 * count)
        return [tuple([first + n for first in firsts for n in (own, 2 * count - 1 - own)]) for own in range(count)]

    def chunk_order(self, length: int, natural: bool) -> list[int]:
        """Returns the permutation of chunks that balances a sequence, or with `natural` the one that undoes that."""
        order = [chunk for own in self.chunks(length) for chunk in own]
        return [order.index(chunk) for chunk in range(len(order))] if natural else order

    def arrives_balanced(self, length: int) -> bool:
        """Says whether the caller's tokens are already in the order that `chunks` gives."""
        return self.balanced and self.shards(self.sequence) > 1 and length % self.length_multiple == 0

    def pieces(self, shard: int, length: int) -> tuple[range, ...]:
        """Returns the tokens that a sequence shard of a DTensor holds. The last shards may be short, or empty."""
        count = self.shards(self.sequence)
        if self.arrives_balanced(length):
            return self.balanced_pieces(shard, length, length // count)
        size = -(-length // count)
        return (range(min(shard * size, length), min((shard + 1) * size, length)),)

    def balanced_pieces(self, shard: int, length: int, held: int) -> tuple[range, ...]:
        """Returns the tokens of a shard in balanced order. It has `held` of them, padding included."""
        own = self.chunks(length)[shard]
        size = held // len(own)
        return tuple([range(chunk * size, (chunk + 1) * size) for chunk in own])

    def places(self, q_len: int, k_len: int) -> list[tuple[tuple[range, ...], tuple[range, ...]]]:
        """Returns the queries and keys, padding included, that the kernels get on a torch_xla mesh.

        There is an entry for each sequence shard, and in a ring for each hop too. There is none if each has all tokens.
        """
        count = self.shards(self.sequence)
        if count == 1 or self.strategy == "ulysses":
            return []
        queries, keys = (
            [self.balanced_pieces(shard, length, self.padded(length) // count) for shard in range(count)]
            for length in (q_len, k_len)
        )
        if self.strategy == "all_gather":
            return [(own, (range(self.padded(k_len)),)) for own in queries]
        return [(queries[shard], keys[shard - hop]) for hop in range(count) for shard in range(count)]

    def padded(self, length: int) -> int:
        """Returns the length to which the kernels pad a sequence on a torch_xla mesh."""
        return length + -length % self.length_multiple if self.shards(self.sequence) > 1 else length

    def token_order(self, length: int) -> np.ndarray:
        tokens = np.arange(length)
        if not self.arrives_balanced(length):
            return tokens
        order = self.chunk_order(length, natural=False)
        return tokens.reshape(len(order), -1)[order].ravel()


@functools.lru_cache(CACHE_SIZE)
def live_hops(
    mask: Mask | None, heads: int, offset: int, queries: tuple[Pieces, ...], keys: tuple[Pieces, ...]
) -> tuple[int, ...]:
    """Returns hop 0, and each later one in which the mask lets some shard see a key."""
    later = (
        hop
        for hop in range(1, len(keys))
        if any(sees_anything(mask, heads, offset, own, keys[shard - hop]) for shard, own in enumerate(queries))
    )
    return 0, *later


@functools.lru_cache(CACHE_SIZE)
def sees_anything(mask: Mask | None, heads: int, offset: int, queries: Pieces, keys: Pieces) -> bool:
    """`heads` counts those of the whole call, and `offset` is its number of keys less its number of queries."""
    if not (queries[0] and keys[0]):
        return False
    axes = (Axis(pieces, len(pieces[0])) for pieces in (queries, keys))
    return schedule(mask, *axes, offset, distinct_heads(mask, range(heads))).live_tiles > 0
