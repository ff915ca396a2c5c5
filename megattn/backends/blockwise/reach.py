"""Finds the keys that a tile of queries can reach, from a row's segment ids and the values that its mask reads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from megattn.core.call import Call
from megattn.core.narrowing import allowed_by_values, values_at
from megattn.formulas.graph import NUMPY
from megattn.masks import Bounds
from megattn.masks.queries import captured_by

VALUE_BLOCK = 64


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


def captured_bounds(call: Call) -> Callable[[slice], Bounds]:
    """Returns a function that takes a tile of queries, and gives bounds [B, blocks of keys] that hold for all heads."""
    mask, shard, k_len = call.settings.mask, call.settings.placed(call.q.shape), call.k.shape[2]
    assert mask is not None
    rows = shard.first_row + np.arange(call.q.shape[0])
    keys = call.keys.first_key + np.arange(k_len + -k_len % VALUE_BLOCK).clip(max=k_len - 1)
    arrays = [x.detach().cpu().numpy() for x in call.operands.captured[: max(captured_by(mask)) + 1]]

    def bounds(tile: slice) -> Bounds:
        queries = shard.first_query + np.arange(tile.start, tile.stop)
        values = values_at(list(zip(arrays, call.settings.captured, strict=False)), queries, keys, call.keys.k_len)
        indices = rows, queries[None], keys.reshape(-1, VALUE_BLOCK)
        found = allowed_by_values(mask, indices, call.keys.k_len - shard.q_len, values, NUMPY)
        return Bounds(found.some[:, 0], found.all[:, 0])

    return bounds
