"""A tile of queries, and the key slices and sub-tiles into which its work is cut.

Scores are laid out as [keys, queries], with a tile's heads side by side along the lanes. A query's statistics are then
a row, and need no reduction across lanes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.kernel.launch import GridIndex, Keys, Launch, Queries, Ref
from megattn.pallas.plan.tables import Tables


class KeySlice(NamedTuple):
    """Consecutive keys that a tile scores in one iteration of its loop."""

    keys: Keys  # refs in VMEM
    at: jax.Array  # the first key's index in those refs
    key_block: jax.Array  # the number of its first key block, among all the device's keys
    size: int
    full: range  # the key blocks that need no mask, counted from the slice's first
    # A tile's first slice may take the sums over from the tile before. This then finishes some heads of that tile.
    take_over: Callable[[range], None] | None = None

    def opens(self, sub_tile: SubTile) -> bool:
        """Says whether this sub-tile is the first to reach its heads' sums, and so must write them and not add."""
        return self.take_over is not None and sub_tile.start == 0

    def needs_mask(self, sub_tile: SubTile) -> bool:
        first, last = sub_tile.start // KEY_BLOCK, (sub_tile.start + sub_tile.size - 1) // KEY_BLOCK
        return first not in self.full or last not in self.full


class SubTile(NamedTuple):
    """The part of a key slice that one matmul scores: some keys, against query heads that share a KV head."""

    start: int
    size: int
    heads: range


def dot(left: jax.Array, right: jax.Array, right_axis: int = 0) -> jax.Array:
    """Returns `left @ right`, or with `right_axis=1` `left @ right.T`, summed in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def as_columns(row: jax.Array, width: int) -> jax.Array:
    """Turns a block's [1, 128] into [128, width], where every column holds that row. `width` is whole blocks."""
    square = jnp.broadcast_to(row, (KEY_BLOCK, KEY_BLOCK)).T
    return jnp.concatenate([square] * (width // KEY_BLOCK), axis=1)


def loop(start: Any, stop: Any, body: Callable[[Any], None]) -> None:
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        body(start)
    else:
        lax.fori_loop(jnp.int32(start), jnp.int32(stop), lambda index, _: body(index), None)


def staggered(
    sub_tiles: Iterable[SubTile], first: Callable[..., Any], second: Callable[..., None], lookahead: int
) -> None:
    """Runs `second(sub_tile, *first(sub_tile))` for each sub-tile, with `first` running `lookahead` sub-tiles ahead.

    The compiler keeps matmuls in program order. So only this order lets one sub-tile's softmax overlap the next one's
    matmul.
    """
    waiting: deque[tuple[Any, ...]] = deque()
    for sub_tile in sub_tiles:
        waiting.append((sub_tile, *first(sub_tile)))
        if len(waiting) > lookahead:
            second(*waiting.popleft())
    for arguments in waiting:
        second(*arguments)


def assemble(sub_tile: SubTile, heads: Iterable[int], part: Callable[[int, int], jax.Array]) -> jax.Array:
    """Builds a sub-tile's [keys, columns] from `part(first key, head)` for each key block and head."""
    starts = range(sub_tile.start, sub_tile.start + sub_tile.size, KEY_BLOCK)
    return jnp.concatenate([jnp.concatenate([part(start, head) for head in heads], axis=1) for start in starts])


class Tile:
    """One tile of queries in the current block."""

    def __init__(self, launch: Launch, tables: Tables, queries: Queries, grid_index: GridIndex, index: Any) -> None:
        self.launch, self.tables, self.queries, self.grid_index = launch, tables, queries, grid_index
        self.config, self.settings = launch.config, launch.problem.settings
        size = self.config.block_q
        self.row = grid_index.query_block * self.config.tiles_per_block + index  # among all the device's tiles
        self.columns = pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)
        self.batch = grid_index.batch
        self.first_head = launch.head_block(grid_index) * (self.config.heads * self.config.folded)
        if tables.origin is not None:
            self.batch, self.first_head = self.batch + tables.origin[0], self.first_head + tables.origin[1]

    def lanes(self, heads: range) -> slice:
        """Returns where these heads lie in a buffer that has a column for each query of each head."""
        return slice(heads.start * self.config.block_q, heads.stop * self.config.block_q)

    def is_turned(self, ref: Ref) -> bool:
        """Says whether a block is [heads, head size, queries]. The rotated copy of q always is."""
        return self.config.length_last or (self.settings.rotary is not None and ref is self.queries.q)

    def load(self, ref: Ref, heads: range) -> jax.Array:
        """Reads this tile's queries of these heads from a block, end to end and in that block's orientation."""
        if self.is_turned(ref):
            return self.load_rows(ref, heads)
        return ref[heads.start : heads.stop, self.columns, :].reshape(-1, ref.shape[2])

    def load_rows(self, ref: Ref, heads: range) -> jax.Array:
        return jnp.concatenate([ref[head, :, self.columns] for head in heads], axis=1)

    def store(self, ref: Ref, head: int, value: jax.Array) -> None:
        """Writes one head's [head size, queries] into a block."""
        if self.config.length_last:
            ref[head, :, self.columns] = value.astype(ref.dtype)
        else:
            ref[head, self.columns, :] = value.astype(ref.dtype).T

    def global_indices(self, key_block: Any, keys: bool) -> Any:
        """Returns where one of the device's blocks of 128 queries or keys starts in the whole sequence."""
        origin, place = self.tables.origin, self.launch.plan.place
        if origin is None:
            return key_block * KEY_BLOCK
        first, pieces = (2 + len(place.queries), place.keys) if keys else (2, place.queries)
        piece: Any
        if len(pieces) > 2:  # Padding counts as part of the last piece.
            piece = jnp.minimum(lax.div(jnp.int32(key_block), jnp.int32(len(pieces[0]) // KEY_BLOCK)), len(pieces) - 1)
        else:
            piece = sum((key_block * KEY_BLOCK >= len(pieces[0])).astype(jnp.int32) for _ in pieces[1:])
        return origin[first + piece] + key_block * KEY_BLOCK - piece * len(pieces[0])
