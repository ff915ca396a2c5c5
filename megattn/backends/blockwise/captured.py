"""Finds the keys that a tile of queries can reach, from the values that its mask reads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from megattn.core.call import Call
from megattn.core.narrowing import allowed_by_values, values_at
from megattn.formulas.graph import NUMPY
from megattn.masks import Bounds
from megattn.masks.queries import captured_by

VALUE_BLOCK = 64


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
