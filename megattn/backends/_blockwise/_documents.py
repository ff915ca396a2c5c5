"""Finds the keys that a tile of queries can reach, from one batch row's segment ids."""

from __future__ import annotations

import numpy as np


def key_ranges(q_ids: np.ndarray, k_ids: np.ndarray, tile: int, grain: int) -> np.ndarray:
    """(start, stop, full_start, full_stop) for each tile of queries.

    No query of the tile shares its id with a key outside [start, stop), whose ends are multiples of `grain`, and all
    of them share it with every key in [full_start, full_stop). Either range may be empty, with stop <= start.
    """
    order = np.argsort(k_ids, kind="stable")
    left, right = (np.searchsorted(k_ids[order], q_ids, side) for side in ("left", "right"))
    sees = (right > left) & (q_ids >= 0)
    start = np.where(sees, order.take(left, mode="clip"), len(k_ids))
    stop = np.where(sees, order[right - 1] + 1, 0)
    unbroken = stop - start == right - left

    edges = np.arange(0, len(q_ids), tile)
    live = np.minimum.reduceat(start, edges) // grain * grain, -(-np.maximum.reduceat(stop, edges) // grain) * grain
    full = np.maximum.reduceat(start, edges), np.minimum.reduceat(stop * unbroken, edges)
    return np.stack([*live, *full], axis=1)
