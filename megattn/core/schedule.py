"""Turns a mask into compact tables of the key tiles that each query tile must visit, and caches them by value."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megattn.masks.base import Mask
from megattn.masks.pairs import Bounds, Rectangles, bounds_of_any
from megattn.masks.queries import bounds_of, captured_by

CACHE_SIZE = 256
MOST_SPANS = 1 << 25  # examined for one table, which takes some seconds and a few GB


@dataclass(frozen=True)
class Axis:
    """Which tokens of a sequence are held, in rising order, and how they are cut into tiles."""

    pieces: tuple[range, ...]
    tile: int

    @classmethod
    def whole(cls, length: int, tile: int) -> Axis:
        return cls((range(length),), tile)

    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(piece.start, piece.stop) for piece in self.pieces])

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and the last token of each tile."""
        indices = self.indices()
        starts = np.arange(0, len(indices), self.tile)
        return indices[starts], indices[np.minimum(starts + self.tile, len(indices)) - 1]


class Schedule(NamedTuple):
    """Query tile i visits `runs[offsets[i]:offsets[i + 1]]`.

    A run is (start, stop, full_start, full_stop) in key tiles. Tiles in [start, stop) are live, and those of them in
    [full_start, full_stop) need no mask. The forward and backward passes both go query tile by query tile.
    """

    offsets: np.ndarray
    runs: np.ndarray

    @property
    def live_tiles(self) -> int:
        return int((self.runs[:, 1] - self.runs[:, 0]).sum())

    def grid(self, key_tiles: int) -> Bounds:
        """Returns which tiles are live and which are full, as booleans [query tiles, key tiles]."""
        grid = Bounds(*np.zeros((2, len(self.offsets) - 1, key_tiles), bool))
        rows = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        for row, (start, stop, full_start, full_stop) in zip(rows, self.runs, strict=True):
            grid.some[row, start:stop] = grid.all[row, full_start:full_stop] = True
        return grid


@functools.lru_cache(maxsize=CACHE_SIZE)
def schedule(mask: Mask | None, queries: Axis, keys: Axis, offset: int, heads: range = range(1)) -> Schedule:
    """Returns one schedule that serves all of `heads`. `offset` is the whole call's number of keys less its number of
    queries.
    """
    row_count = len(queries.edges()[0])
    rows, runs = _join(*_classify(mask, queries, keys, offset, heads))
    tables = Schedule(np.searchsorted(rows, np.arange(row_count + 1)).astype(np.int32), runs.astype(np.int32))
    for table in tables:
        table.flags.writeable = False
    return tables


def coarsened(tables: Schedule, most_runs: int) -> Schedule:
    """Joins the closest runs of each row until `most_runs` remain, or one a row. The gaps become partial tiles."""
    offsets, runs = tables
    if len(runs) <= max(most_runs, 0):
        return tables
    gaps = (runs[:, 0] - np.roll(runs[:, 1], 1)).astype(float)
    gaps[offsets[:-1][np.diff(offsets) > 0]] = np.inf
    first = np.sort(np.argsort(-gaps, kind="stable")[: max(most_runs, np.isinf(gaps).sum())])
    joined = runs[first]
    joined[:, 1] = np.maximum.reduceat(runs[:, 1], first)
    return Schedule(np.searchsorted(first, offsets).astype(np.int32), joined)


def cache_info() -> functools._CacheInfo:
    """Returns the `hits`, `misses`, `maxsize` and `currsize` of the cache of tile tables."""
    return schedule.cache_info()


def cache_clear() -> None:
    """Empties the cache of tile tables and resets its counts."""
    schedule.cache_clear()


def _classify(mask: Mask | None, queries: Axis, keys: Axis, offset: int, heads: range) -> list[np.ndarray]:
    """Returns the live spans as sorted (row, start, stop, full) columns.

    Each row of tiles is halved until its parts are empty, full or one tile wide, so the cost follows the length of
    the mask's outline and not its area.
    """
    (first_query, last_query), (first_key, last_key) = queries.edges(), keys.edges()
    row = np.arange(len(first_query))
    start, stop = np.zeros_like(row), np.full_like(row, len(first_key))
    found, examined = [], 0
    # Halving settles nothing for a mask that reads captured values, since they are not known until the call.
    narrowest = max(1, len(first_key) // 64) if captured_by(mask) else 1
    while len(row):
        if (examined := examined + len(row)) > MOST_SPANS:
            raise ValueError(
                f"the mask {mask} breaks into more than {MOST_SPANS:,} pieces over {last_key[-1] + 1:,} keys: "
                "combine it with a window or chunks, or use a shorter sequence"
            )
        area = Rectangles(0, first_query[row], last_query[row], first_key[start], last_key[stop - 1], offset)
        some, full = _bounds(mask, area, heads)
        settled = full | (stop - start <= narrowest)
        found.append([column[some & settled] for column in (row, start, stop, full)])
        row, start, stop = (column[some & ~settled] for column in (row, start, stop))
        middle = (start + stop) // 2
        row, start, stop = np.r_[row, row], np.r_[start, middle], np.r_[middle, stop]
    columns = [np.concatenate(parts) for parts in zip(*found, strict=True)]
    order = np.lexsort((columns[1], columns[0]))
    return [column[order] for column in columns]


def _bounds(mask: Mask | None, area: Rectangles, heads: range) -> Bounds:
    if mask is None:
        return Bounds(*np.ones((2, len(area.first_key)), bool))
    return bounds_of_any(bounds_of(mask, area._replace(head=head)) for head in heads)


def _join(row: np.ndarray, start: np.ndarray, stop: np.ndarray, full: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Joins spans that touch into runs with at most one full stretch each. Returns each run's row, and the runs."""
    if not len(row):
        return row, np.zeros((0, 4), int)
    apart = np.r_[True, (row[1:] != row[:-1]) | (start[1:] != stop[:-1])]
    opens_stretch = full & (apart | ~np.roll(full, 1))
    earlier = np.cumsum(opens_stretch) - opens_stretch
    first = np.flatnonzero(apart | (opens_stretch & (earlier > np.maximum.accumulate(earlier * apart))))
    run_stop = np.maximum.reduceat(stop, first)
    full_start = np.minimum(np.minimum.reduceat(np.where(full, start, stop.max()), first), run_stop)
    full_stop = np.maximum(np.maximum.reduceat(stop * full, first), full_start)
    return row[first], np.stack([start[first], run_stop, full_start, full_stop], axis=1)
