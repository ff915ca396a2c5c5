"""A tile of queries, and the steps and units into which its work is cut.

Scores are laid out [keys, queries], with a tile's heads side by side along the lanes. A query's statistics are then
rows, which cost no reduction across lanes. Logits are in base 2.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.narrowing import GRANULE
from megattn.pallas.kernel.launch import Keys, Launch, Queries, Ref
from megattn.pallas.plan.tables import Tables

LOG2_E = math.log2(math.e)


class Step(NamedTuple):
    """Consecutive keys that a tile visits."""

    keys: Keys  # refs in VMEM
    at: jax.Array  # the first key's index in those refs
    granule: jax.Array  # its granule among all the device's keys
    size: int
    masked: bool


class Unit(NamedTuple):
    """The part of a step that one matmul scores: some of its keys, against query heads that share a KV head."""

    start: int
    size: int
    heads: range


class Position(NamedTuple):
    """A grid step. It is read once at the top of a kernel, where the interpreter can answer."""

    batch: jax.Array
    owner: jax.Array
    turn: jax.Array
    block: jax.Array

    @classmethod
    def here(cls) -> Position:
        return cls(*map(pl.program_id, range(4)))


def dot(left: jax.Array, right: jax.Array, right_axis: int = 0) -> jax.Array:
    """`left @ right`, or with `right_axis=1` `left @ right.T`, in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def staggered(units: Iterable[Unit], first: Callable[..., Any], second: Callable[..., None], lookahead: int) -> None:
    """Runs `second(unit, *first(unit))` for each unit, with `first` some units ahead.

    The compiler keeps matmuls in program order, so this is what lets one unit's softmax overlap the next one's scores.
    """
    waiting: deque[tuple[Any, ...]] = deque()
    for unit in units:
        waiting.append((unit, *first(unit)))
        if len(waiting) > lookahead:
            second(*waiting.popleft())
    for arguments in waiting:
        second(*arguments)


def assemble(unit: Unit, heads: Iterable[int], part: Callable[[int, int], jax.Array]) -> jax.Array:
    """A unit's [keys, columns], from `part(first key, head)` for each granule and head."""
    starts = range(unit.start, unit.start + unit.size, GRANULE)
    return jnp.concatenate([jnp.concatenate([part(start, head) for head in heads], axis=1) for start in starts])


class Tile:
    """One tile of queries in the current block."""

    def __init__(self, launch: Launch, tables: Tables, queries: Queries, position: Position, index: Any) -> None:
        self.launch, self.tables, self.queries, self.position = launch, tables, queries, position
        self.layout, self.spec = launch.layout, launch.problem.spec
        size = self.layout.tile
        self.row = position.block * self.layout.tiles_per_block + index  # among all the device's tiles
        self.columns = pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)
        self.batch = position.batch
        self.first_head = (position.owner * launch.grid[2] + position.turn) * self.layout.heads
        if tables.origin is not None:
            self.batch, self.first_head = self.batch + tables.origin[0], self.first_head + tables.origin[1]

    def lanes(self, heads: range) -> slice:
        """Where these heads lie in a buffer that has a column for each query of each head."""
        return slice(heads.start * self.layout.tile, heads.stop * self.layout.tile)

    def load(self, ref: Ref, heads: range) -> jax.Array:
        """These heads' queries from a block, end to end, in the arrays' orientation."""
        if self.layout.length_last:
            return self.load_rows(ref, heads)
        return ref[heads.start : heads.stop, self.columns, :].reshape(-1, ref.shape[2])

    def load_rows(self, ref: Ref, heads: range) -> jax.Array:
        return jnp.concatenate([ref[head, :, self.columns] for head in heads], axis=1)

    def store(self, ref: Ref, head: int, value: jax.Array) -> None:
        """Writes one head's [head size, queries] into a block."""
        if self.layout.length_last:
            ref[head, :, self.columns] = value.astype(ref.dtype)
        else:
            ref[head, self.columns, :] = value.astype(ref.dtype).T

    def global_indices(self, granule: Any, keys: bool) -> Any:
        """The index in the whole sequence of a granule's first query or key."""
        origin, place = self.tables.origin, self.launch.plan.place
        if origin is None:
            return granule * GRANULE
        first, pieces = (2 + len(place.queries), place.keys) if keys else (2, place.queries)
        piece = sum((granule * GRANULE >= n * len(pieces[0])).astype(jnp.int32) for n in range(1, len(pieces)))
        return origin[first + piece] + granule * GRANULE - piece * len(pieces[0])
