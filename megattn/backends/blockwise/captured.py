"""Finds the keys that a tile of queries can reach, from the values that a mask_mod captured."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from megattn.core.call import Call
from megattn.core.narrowing import allowed_by_values, key_ranges, values_at
from megattn.formulas.graph import NUMPY
from megattn.masks.queries import captured_by

_KEY_BLOCK = 64


def captured_ranges(call: Call) -> Callable[[slice], list[list[int]]]:
    """Returns a function that takes a tile of queries, and gives each batch row's (start, stop, full_start, full_stop).
    The ranges hold for all heads.
    """
    mask, shard, k_len = call.settings.mask, call.settings.placed(call.q.shape), call.k.shape[2]
    assert mask is not None
    rows = shard.first_row + np.arange(call.q.shape[0])
    keys = call.keys.first_key + np.arange(k_len + -k_len % _KEY_BLOCK).clip(max=k_len - 1)
    arrays = [x.detach().cpu().numpy() for x in call.operands.captured[: max(captured_by(mask)) + 1]]

    def ranges(tile: slice) -> list[list[int]]:
        queries = shard.first_query + np.arange(tile.start, tile.stop)
        values = values_at(list(zip(arrays, call.settings.captured, strict=False)), queries, keys, call.keys.k_len)
        indices = rows, queries[None], keys.reshape(-1, _KEY_BLOCK)
        found = key_ranges([allowed_by_values(mask, indices, call.keys.k_len - shard.q_len, values, NUMPY)])
        return np.minimum(found[:, :, 0].T * _KEY_BLOCK, k_len).tolist()

    return ranges
