"""The loops inside a kernel: over a block's tiles, over each tile's live runs of keys, and over each run's steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import GRANULE
from megattn.pallas.kernel.launch import Keys, Launch, Ref
from megattn.pallas.kernel.scores import Visit
from megattn.pallas.kernel.tile import Step, Tile
from megattn.pallas.plan.kernel_config import STREAM_SLOTS

Body = Callable[[Visit], None]


class Run(NamedTuple):
    """Granules [start, stop) are live, and those in [full_start, full_stop) need no mask."""

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any

    def within(self, other: Run) -> Run:
        return Run(*(pick(a, b) for pick, a, b in zip((jnp.maximum, jnp.minimum) * 2, self, other, strict=True)))


def loop(start: Any, stop: Any, body: Callable[[Any], None]) -> None:
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        body(start)
    else:
        lax.fori_loop(jnp.int32(start), jnp.int32(stop), lambda index, _: body(index), None)


def walk(tile: Tile, keys: Keys, stream: tuple[Keys, Ref] | None, body: Body) -> None:
    """Calls `body` on steps that cover each key that the tile may see, once."""
    tables, launch = tile.tables, tile.launch
    batch, rows = launch.grid[0], launch.grid[3] * tile.layout.tiles_per_block
    row = tile.row
    if tables.schedule_of is not None:
        row += tables.schedule_of[lax.div(tile.first_head, tile.layout.heads)] * rows

    def walk_run(index: Any) -> None:
        run = Run(*(tables.runs[4 * index + field] for field in range(4)))
        if tables.ranges is not None:
            first = tile.position.batch * rows + tile.row
            run = run.within(Run(*(tables.ranges[first + field * batch * rows] for field in range(4))))
        if stream is None:
            _take_steps(tile, keys, 0, run, body)
        else:
            pl.when(run.start < run.stop)(lambda: _stream_run(tile, keys, *stream, run, body))

    loop(tables.offsets[row], tables.offsets[row + 1], walk_run)


def _take_steps(tile: Tile, keys: Keys, first_granule: Any, run: Run, body: Body) -> None:
    """Covers a run with the largest steps that fit. `keys` holds the granules from `first_granule` on.

    Each size, masked or not, is a copy of the body, so only the largest size has a copy without the mask.
    """
    always_full = tile.launch.plan.mask is None and tile.tables.ranges is None
    largest, *smaller = (size // GRANULE for size in tile.layout.steps)

    def step(count: int, masked: bool, granule: Any) -> None:
        at = (granule - first_granule) * GRANULE
        body(Visit(tile, Step(keys, at, granule, count * GRANULE, masked and not always_full)))

    def largest_step(index: Any) -> None:
        granule = run.start + index * largest
        if always_full or not _has_full_stretch(tile.launch, largest):
            step(largest, True, granule)
        else:
            full = (granule >= run.full_start) & (granule + largest <= run.full_stop)
            lax.cond(full, partial(step, largest, False), partial(step, largest, True), granule)

    count = lax.div(jnp.maximum(run.stop - run.start, 0), largest)
    loop(0, count, largest_step)
    granule = run.start + count * largest
    for size in smaller:
        if _can_occur(tile.launch, size):
            fits = granule + size <= run.stop
            pl.when(fits)(partial(step, size, True, granule))
            granule = jnp.where(fits, granule + size, granule)


def _has_full_stretch(launch: Launch, granules: int) -> bool:
    runs = launch.plan.runs
    return bool((runs[:, 3] - runs[:, 2] >= granules).any())


def _can_occur(launch: Launch, granules: int) -> bool:
    """Whether some run ends in a step of this size. Ranges and chunks cut runs anywhere."""
    if launch.plan.tables.ranges is not None or launch.layout.streams:
        return True
    remaining = launch.plan.runs[:, 1] - launch.plan.runs[:, 0]
    for size in launch.layout.steps[: launch.layout.steps.index(granules * GRANULE)]:
        remaining = remaining % (size // GRANULE)
    return bool(np.any(remaining >= granules))


def _stream_run(tile: Tile, hbm: Keys, buffers: Keys, semaphores: Ref, run: Run, body: Body) -> None:
    """Brings a run through VMEM a chunk at a time, and takes the gradients' sums there and back."""
    layout, (batch, owner, _, _) = tile.layout, tile.position
    size = layout.steps[0]
    granules = size // GRANULE
    first, stop = lax.div(run.start, granules), lax.div(run.stop - 1, granules) + 1

    def slot(chunk: Any) -> Keys:
        return Keys(*(None if ref is None else ref.at[lax.rem(chunk, STREAM_SLOTS)] for ref in buffers))

    def copies(chunk: Any, back: bool) -> list[Any]:
        span = pl.ds(pl.multiple_of(chunk * size, size), size)

        def heads(index: Any) -> tuple[Any, ...]:
            return tile.launch.oriented(batch, pl.ds(index * layout.kv_heads, layout.kv_heads), span, slice(None))

        shared = heads(lax.div(owner, layout.split))
        where = Keys(shared, shared, (batch, slice(None), span), heads(owner), heads(owner))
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
        edges = chunk * granules, (chunk + 1) * granules
        _take_steps(tile, slot(chunk), edges[0], run.within(Run(*edges, *edges)), body)
        start(chunk, back=True)

    start(first)
    loop(first, stop, take_chunk)
    loop(jnp.maximum(first, stop + 1 - STREAM_SLOTS), stop, partial(wait, back=True))
