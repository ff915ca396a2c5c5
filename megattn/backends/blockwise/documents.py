"""Finds the keys that a tile of queries can reach, from one batch row's segment ids.

`core.narrowing` answers a like question with fixed shapes on the device, by comparing ranges of ids. Here the ids can
be read on the host, so they are sorted. That is exact to the token, even for unsorted ids, and it also finds where to
split a tile between two documents.
"""

from __future__ import annotations

import numpy as np


def document_ranges(q_ids: np.ndarray, k_ids: np.ndarray, tile: int) -> np.ndarray:
    """Returns [tiles, 13]: where to split each tile, then four numbers for the whole tile and for each of its parts.

    The four are (start, stop, full_start, full_stop). None of the queries shares its id with a key outside
    [start, stop), and all of them share it with every key in [full_start, full_stop). Either range may be empty, with
    stop <= start. A tile is split where its keys move most, which is at its first query if they never do.
    """
    order = np.argsort(k_ids, kind="stable")
    left, right = (np.searchsorted(k_ids[order], q_ids, side) for side in ("left", "right"))
    sees = (right > left) & (q_ids >= 0)
    start = np.where(sees, order.take(left, mode="clip"), len(k_ids))
    stop = np.where(sees, order[right - 1] + 1, 0)
    unbroken_stop = stop * (stop - start == right - left)

    def ranges(edges: np.ndarray) -> np.ndarray:
        live = np.minimum.reduceat(start, edges), np.maximum.reduceat(stop, edges)
        return np.stack([*live, np.maximum.reduceat(start, edges), np.minimum.reduceat(unbroken_stop, edges)], axis=1)

    edges = np.arange(0, len(q_ids), tile)
    moves = np.zeros(len(edges) * tile, int)
    moves[1 : len(q_ids)] = abs(start[1:] - start[:-1])
    moves[edges] = 0
    cuts = edges + moves.reshape(-1, tile).argmax(1)
    parts = ranges(np.stack([edges, cuts], axis=1).ravel())
    return np.concatenate([cuts[:, None], ranges(edges), parts.reshape(-1, 8)], axis=1)
