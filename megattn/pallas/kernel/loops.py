"""The loops inside a kernel: over a block's tiles, over each tile's live runs of keys, and over each run's slices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.kernel.launch import Keys, Launch, Ref
from megattn.pallas.kernel.padding import clear_keys
from megattn.pallas.kernel.scores import TileScores
from megattn.pallas.kernel.tile import KeySlice, Tile, loop
from megattn.pallas.plan.kernel_config import STREAM_SLOTS

Body = Callable[[TileScores], None]


class Run(NamedTuple):
    """The key blocks in [start, stop) are live, and those in [full_start, full_stop) need no mask."""

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any

    def within(self, other: Run) -> Run:
        return Run(*(pick(a, b) for pick, a, b in zip((jnp.maximum, jnp.minimum) * 2, self, other, strict=True)))


def walk(tile: Tile, keys: Keys, stream: tuple[Keys, Ref] | None, body: Body) -> None:
    """Calls `body` on key slices that together cover each key that the tile may see exactly once."""
    tables, launch = tile.tables, tile.launch
    batch, rows = launch.grid[0], launch.grid[3] * tile.config.tiles_per_block
    row = tile.row
    if tables.schedule_of is not None:
        row += tables.schedule_of[lax.div(tile.first_head, tile.config.heads)] * rows

    def walk_run(index: Any) -> None:
        run = Run(*(tables.runs[4 * index + field] for field in range(4)))
        if tables.ranges is not None:
            first = tile.grid_index.batch * rows + tile.row
            run = run.within(Run(*(tables.ranges[first + field * batch * rows] for field in range(4))))
        if stream is None:
            _take_slices(tile, keys, 0, run, body)
        else:
            pl.when(run.start < run.stop)(lambda: _stream_run(tile, keys, *stream, run, body))

    loop(tables.offsets[row], tables.offsets[row + 1], walk_run)


def _take_slices(tile: Tile, keys: Keys, first_key_block: Any, run: Run, body: Body) -> None:
    """Covers a run with the largest key slices that fit. `keys` holds the key blocks from `first_key_block` on.

    Each size of slice, with a mask or without, is another copy of the body in the program. So only the largest size has
    a copy without the mask.
    """
    always_full = tile.launch.plan.mask is None and tile.tables.ranges is None
    largest, *smaller = (size // KEY_BLOCK for size in tile.config.slice_sizes)

    def key_slice(count: int, masked: bool, key_block: Any) -> None:
        at = (key_block - first_key_block) * KEY_BLOCK
        body(TileScores(tile, KeySlice(keys, at, key_block, count * KEY_BLOCK, masked and not always_full)))

    def largest_slice(index: Any) -> None:
        key_block = run.start + index * largest
        if always_full or not _has_full_stretch(tile.launch, largest):
            key_slice(largest, True, key_block)
        else:
            full = (key_block >= run.full_start) & (key_block + largest <= run.full_stop)
            lax.cond(full, partial(key_slice, largest, False), partial(key_slice, largest, True), key_block)

    clear_keys(tile, keys, first_key_block, run.start, run.stop)
    count = lax.div(jnp.maximum(run.stop - run.start, 0), largest)
    loop(0, count, largest_slice)
    key_block = run.start + count * largest
    for size in smaller:
        if _can_occur(tile.launch, size):
            fits = key_block + size <= run.stop
            pl.when(fits)(partial(key_slice, size, True, key_block))
            key_block = jnp.where(fits, key_block + size, key_block)


def _has_full_stretch(launch: Launch, key_blocks: int) -> bool:
    runs = launch.plan.runs
    return bool((runs[:, 3] - runs[:, 2] >= key_blocks).any())


def _can_occur(launch: Launch, key_blocks: int) -> bool:
    """Says whether some run ends in a slice of this size. Narrowing and streaming can cut a run anywhere."""
    if launch.plan.tables.ranges is not None or launch.config.streams:
        return True
    remaining = launch.plan.runs[:, 1] - launch.plan.runs[:, 0]
    for size in launch.config.slice_sizes[: launch.config.slice_sizes.index(key_blocks * KEY_BLOCK)]:
        remaining = remaining % (size // KEY_BLOCK)
    return bool(np.any(remaining >= key_blocks))


def _stream_run(tile: Tile, hbm: Keys, buffers: Keys, semaphores: Ref, run: Run, body: Body) -> None:
    """Brings a run of keys through VMEM one chunk at a time. The sums of dk and dv come in with each chunk and go back
    after it.
    """
    config, (batch, kv_head_block, _, _) = tile.config, tile.grid_index
    size = config.slice_sizes[0]
    key_blocks = size // KEY_BLOCK
    first, stop = lax.div(run.start, key_blocks), lax.div(run.stop - 1, key_blocks) + 1

    def slot(chunk: Any) -> Keys:
        return Keys(*(None if ref is None else ref.at[lax.rem(chunk, STREAM_SLOTS)] for ref in buffers))

    def copies(chunk: Any, back: bool) -> list[Any]:
        span = pl.ds(pl.multiple_of(chunk * size, size), size)

        def heads(index: Any) -> tuple[Any, ...]:
            return tile.launch.oriented(batch, pl.ds(index * config.kv_heads, config.kv_heads), span, slice(None))

        shared = heads(lax.div(kv_head_block, config.split))
        where = Keys(shared, shared, (batch, slice(None), span), heads(kv_head_block), heads(kv_head_block))
        pairs = list(zip(hbm, where, slot(chunk), strict=True))[3 if back else 0 :]
        ends = [(near, far.at[at]) if back else (far.at[at], near) for far, at, near in pairs if far is not None]
        return [pltpu.make_async_copy(source, to, semaphores.at[lax.rem(chunk, STREAM_SLOTS)]) for source, to in ends]

    def start(chunk: Any, back: bool = False) -> None:
        for copy in copies(chunk, back):
            copy.start()

    def wait(chunk: Any, back: bool = False) -> None:
        for copy in copies(chunk, back):
            copy.wait()

    def take_chunk(chunk: Any) -> None:
        leaving = chunk + 1 - STREAM_SLOTS  # the chunk whose slot the next one takes
        pl.when(leaving >= first)(lambda: wait(leaving, back=True))
        pl.when(chunk + 1 < stop)(lambda: start(chunk + 1))
        wait(chunk)
        edges = chunk * key_blocks, (chunk + 1) * key_blocks
        _take_slices(tile, slot(chunk), edges[0], run.within(Run(*edges, *edges)), body)
        start(chunk, back=True)

    start(first)
    loop(first, stop, take_chunk)
    loop(jnp.maximum(first, stop + 1 - STREAM_SLOTS), stop, partial(wait, back=True))
