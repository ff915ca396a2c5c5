"""Plans a call whose blocks are selected at run time, so that its work follows the blocks that were chosen.

The pairs of a query and a block are sorted by block. The queries that chose a block are then gathered, and meet its
keys in one matmul.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from megattn.backends.blockwise.plan import Span, Strip, strips
from megattn.core.call import Call
from megattn.masks import Rectangles
from megattn.masks.queries import bounds_of
from megattn.masks.selection import Parted, parted

# The costs are in units of one score, and were fitted to timings on one core.
_PER_STRIP = 3 << 14
_PER_ROW = 48  # for gathering one head's query, and merging its result
_PER_MASKED_PAIR = 2  # for spreading the selection over a tile, on the dense path
_MOST_SCORES = 1 << 18  # in a block, which then stays in the cache
_MOST_KEYS = 512


class Division(NamedTuple):
    """A call as two parts that share no pair. Either may be absent."""

    dense: Call | None
    gathered: Call | None = None
    strips: tuple[Strip, ...] = ()  # of the gathered part. Each holds a query at most once.


def divided(call: Call) -> Division:
    """Gathers where that is cheaper than scoring every tile. Only a CPU's indices can be read without a wait."""
    parts = None if call.operands.selection is None else parted(call.settings.mask)
    if parts is None or not call.q.is_cpu or any(x.trained or x.along == "diagonal" for x in call.settings.captured):
        return Division(call)
    (_, heads, _, _), (_, groups, k_len, _), starts = call.q.shape, call.k.shape, call.operands.selection
    budget, stacked = _dense_cost(call), heads // groups
    per_entry = stacked * (min(parts.chosen.block_size, k_len) + _PER_ROW) * groups // starts.shape[1]
    if parts.chosen.block_size < _PER_ROW and int((starts >= 0).sum()) * per_entry > budget:
        return Division(call)  # Tiny blocks come in great numbers, so they are not even sorted.
    found = []
    for strip in _strips(call, parts):
        budget -= sum(_PER_STRIP + stacked * strip.height * (span.width + _PER_ROW) for span in strip.spans)
        if budget < 0:
            return Division(call)
        found.append(strip)
    beside = None if parts.beside is None else call.with_settings(mask=parts.beside)
    return Division(beside, call.with_settings(mask=parts.within), tuple(found))


def _dense_cost(call: Call) -> int:
    stacked, cost = call.q.shape[1] // call.k.shape[1], 0
    for strip in strips(call):
        rows = (strip.rows.stop - strip.rows.start) * (strip.groups.stop - strip.groups.start) * strip.height
        cost += sum(_PER_STRIP + rows * span.width * (stacked + _PER_MASKED_PAIR) for span in strip.spans)
    return cost


def _strips(call: Call, parts: Parted) -> Iterator[Strip]:
    selection, (_, groups, k_len, _) = call.operands.selection.numpy(), call.k.shape
    size, stacked = parts.chosen.block_size, call.q.shape[1] // groups
    most = max(_MOST_SCORES // (stacked * min(size, k_len, _MOST_KEYS)), 1)
    for row, own in np.ndindex(selection.shape[:2]):
        for start, is_full, queries in _by_block(call, parts, row, selection[row, own]):
            stop = min(start + size, k_len)
            edges = [(first, min(first + _MOST_KEYS, stop)) for first in range(start, stop, _MOST_KEYS)]
            spans = [Span(first, last, first, last if is_full else first) for first, last in edges]
            for group in range(groups) if selection.shape[1] == 1 else (own,):
                for piece in torch.from_numpy(queries).tensor_split(-(-len(queries) // most)):
                    yield Strip(slice(row, row + 1), slice(group, group + 1), piece, spans)


def _by_block(call: Call, parts: Parted, row: int, starts: np.ndarray) -> Iterator[tuple[int, bool, np.ndarray]]:
    """Yields a block's first key, whether these queries see all of it, and the queries."""
    starts, k_len = np.sort(starts, 1), call.k.shape[2]
    is_new = (starts >= 0) & (starts < k_len) & (np.diff(starts, prepend=-1) != 0)
    queries, firsts = is_new.nonzero()[0], starts[is_new].astype(np.int64)
    lasts = np.minimum(firsts + parts.chosen.block_size, k_len) - 1
    some, full = np.ones((2, len(queries)), bool)
    if parts.within is not None and len(queries):
        shard = call.settings.placed(call.q.shape)
        whole = queries + shard.first_query
        bounds = bounds_of(parts.within, Rectangles(None, whole, whole, firsts, lasts, k_len - shard.q_len))
        some, full = some & bounds.some, full & bounds.all
    if call.operands.q_ids is not None:
        q_ids, k_ids = call.operands.q_ids[row].numpy()[queries], call.operands.k_ids[row].numpy()
        changes = np.r_[0, np.cumsum(k_ids[1:] != k_ids[:-1])]
        is_uniform, is_own = changes[firsts] == changes[lasts], q_ids == k_ids[firsts]
        some, full = some & (q_ids >= 0) & (is_own | ~is_uniform), full & is_own & is_uniform
    labels = (2 * firsts + full)[some]
    order = np.argsort(labels, kind="stable")
    distinct, edges = np.unique(labels[order], return_index=True)
    for label, own in zip(distinct.tolist(), np.split(queries[some][order], edges[1:]), strict=False):
        yield label // 2, bool(label % 2), own
