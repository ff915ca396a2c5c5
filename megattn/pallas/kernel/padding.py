"""Overwrites padded tokens with zeros in VMEM, before a tile reads them.

Masking is not enough, since a matmul multiplies a weight of 0 by whatever the token holds, and that may be NaN. Doing
it outside the kernel would cost every packed call another trip through HBM. Here, a batch row without padding pays only
for testing one bit. Pallas never copies an input's block back to HBM, so the caller's arrays keep their values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.kernel.launch import Keys, Ref
from megattn.pallas.kernel.tile import Tile, as_columns, loop


def if_padded(tile: Tile, clear: Callable[[], None]) -> None:
    """Calls `clear` if the tile's batch row has padding. The other functions here belong inside it."""
    if tile.tables.padding is not None:
        pl.when(_is_set(tile, 0))(clear)


def clear_queries(tile: Tile, *refs: Ref) -> None:
    """Clears the tile's padded queries in each of these blocks, which are shaped like q's."""
    if tile.settings.rotary is not None:  # The rotated copy is clear already.
        refs = tuple(ref for ref in refs if ref is not tile.queries.q)
    count = tile.config.block_q // KEY_BLOCK
    first_held = tile.grid_index.query_block * (tile.config.query_block // KEY_BLOCK)
    clear = partial(_clear, tile, refs, tile.queries.ids, first_held)
    _on_padded_blocks(tile, 0, tile.row * count, (tile.row + 1) * count, clear)


def clear_keys(tile: Tile, keys: Keys, first_held: Any, start: Any, stop: Any) -> None:
    """Clears the padded keys and values of the key blocks in [start, stop). `keys` holds those from `first_held` on."""
    clear = partial(_clear, tile, (keys.k, keys.v), keys.ids, first_held)
    _on_padded_blocks(tile, tile.launch.padded.q.shape[2] // KEY_BLOCK, start, stop, clear)


def _on_padded_blocks(tile: Tile, side: int, start: Any, stop: Any, action: Callable[[Any], None]) -> None:
    """Calls `action` on each block in [start, stop) that holds padding. A row's bits for them begin after `side`."""

    def visit(block: Any) -> None:
        pl.when(_is_set(tile, 1 + side + block))(partial(action, block))

    loop(start, stop, visit)


def _is_set(tile: Tile, place: Any) -> jax.Array:
    bits, (q, k) = tile.tables.padding, tile.launch.padded[:2]
    assert bits is not None
    index = tile.grid_index.batch * (1 + (q.shape[2] + k.shape[2]) // KEY_BLOCK) + place
    return (bits[index >> 5] >> (index & 31)) & 1 == 1


def _clear(tile: Tile, refs: tuple[Ref, ...], ids: Ref, first_held: Any, block: Any) -> None:
    span = pl.ds(pl.multiple_of((block - first_held) * KEY_BLOCK, KEY_BLOCK), KEY_BLOCK)
    row = ids[0:1, span]

    def clear_head(ref: Ref, head: Any) -> None:
        where = tile.launch.oriented(head, span, slice(None))
        x = ref[where].astype(jnp.float32)  # not every chip can select among 16-bit numbers
        own = jnp.broadcast_to(row, x.shape) if tile.config.length_last else as_columns(row, x.shape[1])
        ref[where] = jnp.where(own < 0, 0.0, x).astype(ref.dtype)

    for ref in refs:
        loop(0, ref.shape[0], partial(clear_head, ref))
