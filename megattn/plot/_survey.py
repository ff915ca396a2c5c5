"""Which pairs of one batch row and head are visible, and what the kernel does with each tile."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megattn.core.narrowing import KEY_BLOCK, allowed_by_values, key_ranges, shared_documents
from megattn.core.schedule import Axis, schedule
from megattn.formulas.graph import NUMPY
from megattn.masks.base import Mask
from megattn.masks.mask_mod import captured_by

SKIPPED, PARTIAL, FULL = range(3)
_MOST_POINTS = 1024  # along each side


class Survey(NamedTuple):
    tiles: np.ndarray  # [query tiles, key granules] of SKIPPED, PARTIAL and FULL
    queries: np.ndarray  # all, or a sample
    keys: np.ndarray
    visible: np.ndarray  # [queries, keys]


def survey(
    mask: Mask, lengths: tuple[int, int], ids: tuple[np.ndarray, np.ndarray] | None, row: int, head: int, tile: int
) -> Survey:
    on_host, (q_len, k_len) = mask._on_host(row, head, *lengths), lengths
    queries, keys = (np.arange(n + -n % size).clip(max=n - 1) for n, size in ((q_len, tile), (k_len, KEY_BLOCK)))
    axes = Axis.whole(q_len, tile), Axis.whole(k_len, KEY_BLOCK)
    offsets, runs = schedule(on_host.mask, *axes, k_len - q_len, range(head, head + 1))

    narrowed = []
    if ids is not None:
        narrowed.append(shared_documents(ids[0][None, None, queries], ids[1][None, None, keys], tile))
    if captured_by(on_host.mask):
        parts = [(kind.at(x, queries, keys, k_len), kind) for x, kind in on_host.captured]
        indices = np.array([row]), queries.reshape(-1, tile), keys.reshape(-1, KEY_BLOCK)
        narrowed.append(allowed_by_values(on_host.mask, indices, k_len - q_len, parts, NUMPY))
        runs = runs[:, [0, 1, 0, 1]]
    rows_of_runs = np.repeat(range(len(offsets) - 1), np.diff(offsets))
    if narrowed:
        ranges = key_ranges(narrowed)[:, 0, rows_of_runs].T
        runs = np.where([True, False] * 2, np.maximum(runs, ranges), np.minimum(runs, ranges))

    tiles = np.full((len(queries) // tile, len(keys) // KEY_BLOCK), SKIPPED, np.int8)
    for owner, (start, stop, full_start, full_stop) in zip(rows_of_runs, runs, strict=True):
        tiles[owner, start:stop] = PARTIAL
        tiles[owner, full_start:full_stop] = FULL

    queries, keys = _sample(q_len, 0), _sample(k_len, 1)
    visible = on_host.allows(queries, keys)
    if ids is not None:
        visible &= (ids[0][queries, None] == ids[1][keys]) & (ids[1][keys] >= 0)
    return Survey(tiles, queries, keys, visible)


def _sample(length: int, seed: int) -> np.ndarray:
    """One token from each equal stretch, drawn at random so that no stride of the mask can hide."""
    edges = np.linspace(0, length, min(length, _MOST_POINTS) + 1).round().astype(int)
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])
