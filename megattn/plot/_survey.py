"""Finds which pairs of one batch row and head are visible, and what the kernel does with each tile."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megattn.core.narrowing import KEY_BLOCK, allowed_by_values, key_ranges, shared_documents, values_at
from megattn.core.schedule import Axis, schedule
from megattn.formulas.graph import NUMPY
from megattn.masks.base import Mask, on_host
from megattn.masks.by_document import array_ranks, by_document, counts_tokens, separate_runs
from megattn.masks.queries import captured_by

SKIPPED, PARTIAL, FULL = range(3)
_MOST_POINTS = 1024  # along each side


class Survey(NamedTuple):
    tiles: np.ndarray  # [query tiles, key blocks] of SKIPPED, PARTIAL and FULL
    queries: np.ndarray  # all of them, or a sample
    keys: np.ndarray
    visible: np.ndarray  # [queries, keys]


def survey(
    mask: Mask, lengths: tuple[int, int], ids: tuple[np.ndarray, np.ndarray] | None, row: int, head: int, tile: int
) -> Survey:
    hosted, (q_len, k_len) = on_host(mask, row, head, *lengths), lengths
    if ids is not None and counts_tokens(hosted.mask):
        q_ids, k_ids = (x[None] for x in ids)
        ranks = array_ranks(q_ids[:, None], k_ids[:, None], np)
        mask, added = by_document(hosted.mask, q_ids, k_ids, ranks, len(hosted.captured))
        hosted = hosted._replace(mask=mask, captured=hosted.captured + added)
    queries, keys = (np.arange(n + -n % size).clip(max=n - 1) for n, size in ((q_len, tile), (k_len, KEY_BLOCK)))
    axes = Axis.whole(q_len, tile), Axis.whole(k_len, KEY_BLOCK)
    key_blocks = np.arange(len(keys) // KEY_BLOCK)
    live, full = schedule(hosted.mask, *axes, k_len - q_len, range(head, head + 1)).grid(len(key_blocks))

    narrowed, count = [], 1
    if ids is not None:
        narrowed.append(shared_documents(ids[0][None, None, queries], ids[1][None, None, keys], tile, np))
    if captured_by(hosted.mask):
        indices = np.array([row]), queries.reshape(-1, tile), keys.reshape(-1, KEY_BLOCK)
        values = values_at(hosted.captured, queries, keys, k_len)
        narrowed.append(allowed_by_values(hosted.mask, indices, k_len - q_len, values, NUMPY))
        full, count = live, separate_runs(hosted.mask)  # The captured values alone then say which tiles are full.
    if narrowed:
        start, stop, full_start, full_stop = key_ranges(narrowed, count)[:, 0, :, :, None]
        live = live & ((start <= key_blocks) & (key_blocks < stop)).any(1)
        full = full & ((full_start <= key_blocks) & (key_blocks < full_stop)).any(1)
    tiles = np.select([live & full, live], [np.int8(FULL), np.int8(PARTIAL)], np.int8(SKIPPED))

    queries, keys = _sample(q_len, 0), _sample(k_len, 1)
    visible = hosted.allows(queries, keys)
    if ids is not None:
        visible &= (ids[0][queries, None] == ids[1][keys]) & (ids[1][keys] >= 0)
    return Survey(tiles, queries, keys, visible)


def _sample(length: int, seed: int) -> np.ndarray:
    """Returns one token from each equal stretch. They are drawn at random, so that no stride in the mask can hide."""
    edges = np.linspace(0, length, min(length, _MOST_POINTS) + 1).round().astype(int)
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])
