"""The loops inside a kernel: over a block's tiles, over each tile's live runs of keys, and over each run's slices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.kernel.launch import Keys, Launch, Ref
from megattn.pallas.kernel.padding import clear_keys, if_padded
from megattn.pallas.kernel.scores import TileScores
from megattn.pallas.kernel.tile import KeySlice, Tile, loop
from megattn.pallas.plan.kernel_config import STREAM_SLOTS

Body = Callable[[TileScores], None]


class Stages(NamedTuple):
    """What a pass does for each tile, in this order."""

    clear: Callable[[Tile], None]  # the padded queries
    begin: Callable[[Tile], None]  # It is left out if the first slice takes the sums over, and so begins by itself.
    accumulate: Body  # It is called on key slices that together cover each key that the tile may see exactly once.
    finish: Callable[[Tile, range], None]  # It only writes these heads' outputs, so a later call undoes an earlier one.


class Run(NamedTuple):
    """The key blocks in [start, stop) are live, and those in [full_start, full_stop) need no mask."""

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any

    def within(self, other: Run) -> Run:
        return Run(*(pick(a, b) for pick, a, b in zip((jnp.maximum, jnp.minimum) * 2, self, other, strict=True)))


def walk(
    launch: Launch, tile_at: Callable[[Any], Tile], keys: Keys, stream: tuple[Keys, Ref] | None, stages: Stages
) -> None:
    """Takes each tile of the current block through the stages."""
    count, heads = launch.config.tiles_per_block, range(launch.config.heads)

    def take(tile: Tile, run: Run) -> None:
        _take_run(tile, keys, stream, run, stages.accumulate)

    def on_its_own(index: Any) -> None:
        tile = tile_at(index)
        if_padded(tile, lambda: stages.clear(tile))
        stages.begin(tile)
        loop(*_runs_of(tile), lambda number: _over_ranges(tile, lambda part: take(tile, _run(tile, number, part))))
        stages.finish(tile, heads)

    def overlapped(index: Any) -> None:
        tile = tile_at(index)

        def finish_previous(heads: range) -> None:
            if count > 1:  # The first tile has none before it, and is finished once too early.
                stages.finish(tile_at(jnp.maximum(index - 1, 0)), heads)

        _take_tail_first(tile, keys, finish_previous, stages)

    loop(0, count, overlapped if launch.plan.slicing.tails else on_its_own)
    if launch.plan.slicing.tails:
        stages.finish(tile_at(count - 1), heads)


def _runs_of(tile: Tile) -> tuple[Any, Any]:
    """Returns the number of the tile's first static run, and of the one after its last."""
    tables, row = tile.tables, tile.row
    if tables.schedule_of is not None:
        row += tables.schedule_of[lax.div(tile.first_head, tile.config.heads)] * _tiles_in_a_row(tile)
    return tables.offsets[row], tables.offsets[row + 1]


def _range_count(tile: Tile) -> Any:
    counts = tile.tables.range_counts
    return 1 if counts is None else counts[tile.grid_index.batch * _tiles_in_a_row(tile) + tile.row]


def _over_ranges(tile: Tile, body: Callable[[Any], None]) -> None:
    loop(0, _range_count(tile), body)


def _run(tile: Tile, number: Any, part: Any) -> Run:
    """Reads a static run, and narrows it to one of the ranges that the tile's batch row leaves."""
    tables, rows, count = tile.tables, _tiles_in_a_row(tile), tile.launch.plan.ranges_per_tile
    run = Run(*(tables.runs[4 * number + field] for field in range(4)))
    if tables.ranges is None:
        return run
    first = tile.grid_index.batch * rows + tile.row
    first = first if count == 1 else first * count + part
    return run.within(Run(*(tables.ranges[first + field * tile.launch.grid[0] * rows * count] for field in range(4))))


def _tiles_in_a_row(tile: Tile) -> int:
    return tile.launch.grid[3] * tile.config.tiles_per_block


def _take_run(tile: Tile, keys: Keys, stream: tuple[Keys, Ref] | None, run: Run, body: Body) -> None:
    if stream is None:
        if_padded(tile, lambda: clear_keys(tile, keys, 0, run.start, run.stop))
        _take_slices(tile, keys, 0, run, body)
    else:
        pl.when(run.start < run.stop)(lambda: _stream_run(tile, keys, *stream, run, body))


def _take_tail_first(tile: Tile, keys: Keys, finish_previous: Callable[[range], None], stages: Stages) -> None:
    """Covers a tile's only static run, beginning with one slice of the exact size for the end of its last range.

    The compiler overlaps work only between two branches. So the previous tile is finished within that slice, a few
    heads at a time, while the matmuls run.
    """
    tails, (first, stop) = tile.launch.plan.slicing.tails, _runs_of(tile)
    number, last = jnp.minimum(first, tile.tables.runs.shape[0] // 4 - 1), _range_count(tile) - 1
    run = _run(tile, number, last)
    length = jnp.where(first < stop, jnp.maximum(run.stop - run.start, 0), 0)
    longest = tile.config.longest_tail // KEY_BLOCK
    exact = lax.rem(length - 1, longest) + 1  # or 0 or 1 for an empty run
    if len(tails) < longest:
        exact = jnp.where(reduce(operator.or_, (exact == size for size in tails)), exact, 0)
    tail = jnp.minimum(exact, length)
    rest = run._replace(stop=run.start + length - tail)

    def clear() -> None:
        stages.clear(tile)
        clear_keys(tile, keys, 0, run.start, run.start + length)

    def begin_with(size: int) -> None:
        if size:
            _take_slice(tile, keys, 0, stages.accumulate, size, tails[size], rest.stop, finish_previous)
        else:
            finish_previous(range(tile.config.heads))
            stages.begin(tile)

    def begin_with_one_of(sizes: list[int]) -> None:
        if not (half := len(sizes) // 2):
            return begin_with(sizes[0])
        lax.cond(tail < sizes[half], *(partial(begin_with_one_of, part) for part in (sizes[:half], sizes[half:])))

    def take_range(part: Any) -> None:
        own = _run(tile, number, part)
        _take_run(tile, keys, None, own._replace(stop=jnp.where(part == last, rest.stop, own.stop)), stages.accumulate)

    if_padded(tile, clear)
    begin_with_one_of([0, *tails])
    if tile.tables.range_counts is None:
        _take_slices(tile, keys, 0, rest, stages.accumulate)
    else:
        loop(0, jnp.where(first < stop, last + (rest.start < rest.stop), 0), take_range)


def _take_slices(tile: Tile, keys: Keys, first_held: Any, run: Run, body: Body) -> None:
    """Covers a run with the largest key slices that fit. `keys` holds the key blocks from `first_held` on."""
    slicing, take = tile.launch.plan.slicing, partial(_take_slice, tile, keys, first_held, body)
    largest = slicing.largest
    masked, unmasked = (partial(take, largest, full) for full in (range(0), range(largest)))

    def largest_slice(index: Any) -> None:
        key_block = run.start + index * largest
        if slicing.has_masked and slicing.has_unmasked:
            lax.cond(
                (key_block >= run.full_start) & (key_block + largest <= run.full_stop), unmasked, masked, key_block
            )
        else:
            (masked if slicing.has_masked else unmasked)(key_block)

    count = lax.div(jnp.maximum(run.stop - run.start, 0), largest)
    if slicing.has_masked or slicing.has_unmasked:
        loop(0, count, largest_slice)
    key_block = run.start + count * largest
    for size, full in slicing.smaller.items():
        if slicing.repeats(size) and tile.tables.range_counts is not None:
            count = lax.div(jnp.maximum(run.stop - key_block, 0), size)
            loop(0, count, lambda index: take(size, full, key_block + index * size))  # noqa: B023
            key_block = key_block + count * size
        else:
            fits = key_block + size <= run.stop
            pl.when(fits)(partial(take, size, full, key_block))
            key_block = jnp.where(fits, key_block + size, key_block)


def _take_slice(
    tile: Tile,
    keys: Keys,
    first_held: Any,
    body: Body,
    size: int,
    full: range,
    key_block: Any,
    take_over: Callable[[range], None] | None = None,
) -> None:
    at = (key_block - first_held) * KEY_BLOCK
    body(TileScores(tile, KeySlice(keys, at, key_block, size * KEY_BLOCK, full, take_over)))


def _stream_run(tile: Tile, hbm: Keys, buffers: Keys, semaphores: Ref, run: Run, body: Body) -> None:
    """Brings a run of keys through VMEM one chunk at a time. The sums of dk and dv come in with each chunk and go back
    after it.
    """
    config, (batch, kv_head_block, _, _) = tile.config, tile.grid_index
    size = config.block_kv_sizes[0]
    key_blocks = size // KEY_BLOCK
    first, stop = lax.div(run.start, key_blocks), lax.div(run.stop - 1, key_blocks) + 1

    def slot(chunk: Any) -> Keys:
        return Keys(*(None if ref is None else ref.at[lax.rem(chunk, STREAM_SLOTS)] for ref in buffers))

    def copies(chunk: Any, back: bool) -> list[Any]:
        span = pl.ds(pl.multiple_of(chunk * size, size), size)

        def heads(index: Any) -> tuple[Any, ...]:
            return batch, pl.ds(index * config.kv_heads, config.kv_heads), span, slice(None)

        shared = tile.launch.oriented(*heads(lax.div(kv_head_block, config.split)))
        own = tile.launch.summed(*heads(kv_head_block))
        where = Keys(shared, shared, (batch, slice(None), span), own, own)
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
        part = run.within(Run(*edges, *edges))
        if_padded(tile, lambda: clear_keys(tile, slot(chunk), edges[0], part.start, part.stop))
        _take_slices(tile, slot(chunk), edges[0], part, body)
        start(chunk, back=True)

    start(first)
    loop(first, stop, take_chunk)
    loop(jnp.maximum(first, stop + 1 - STREAM_SLOTS), stop, partial(wait, back=True))
