"""The tiles that a call's own values leave live: its segment ids, and the tensors that its mask captured.

This takes numpy or JAX arrays, whose lengths are whole tiles. Bounds are [B, query tiles, key granules].
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from megattn.formulas.graph import Array, Captured, Library
from megattn.formulas.intervals import Interval
from megattn.masks.base import Bounds, Mask, Rectangles

KEY_BLOCK = 128  # keys are planned, and positions placed, in units of one vector register's width
_INT32_MAX = 2**31 - 1


def shared_documents(q_ids: Array, k_ids: Array, tile: int) -> Bounds:
    """From int32 [B, words, S]. Some pairs share a document only if the two spans of ids overlap."""
    q_low, q_high, q_uniform, q_first = (x[..., :, None] for x in _id_spans(q_ids, tile))
    k_low, k_high, k_uniform, k_first = (x[..., None, :] for x in _id_spans(k_ids, KEY_BLOCK))
    return Bounds((q_low <= k_high) & (k_low <= q_high), q_uniform & k_uniform & (q_first == k_first).all(1))


def allowed_by_values(
    mask: Mask, indices: Sequence[Array], offset: int, captured: Sequence[tuple[Array, Captured]], library: Library
) -> Bounds:
    """For all heads together.

    `indices` are the global ones of the batch rows [B], queries [tiles, tile] and keys [granules, granule].
    `captured` holds the values at those, as [B or 1, H or 1, queries or 1, keys or 1].
    """
    rows, queries, keys = indices

    def span(place: int) -> Interval | None:
        x, kind = captured[place]
        if kind.along == "diagonal":
            return None
        tall, wide = min(x.shape[2], queries.shape[1]), min(x.shape[3], keys.shape[1])
        tiles = x.reshape(*x.shape[:2], -1, tall, x.shape[3] // wide, wide)
        return Interval(tiles.min((1, 3, 5)), tiles.max((1, 3, 5)))

    edges = queries[:, :1], queries[:, -1:], keys[:, 0], keys[:, -1]
    found = mask.bounds(Rectangles(None, *edges, offset, rows[:, None, None], library, span))
    return Bounds(*(library.module.broadcast_to(x, (len(rows), len(queries), len(keys))) for x in found))


def key_ranges(bounds: Sequence[Bounds]) -> Array:
    """For each query tile, one run that covers what all the bounds leave: int32 [4, B, tiles]. Gaps only widen it."""
    some, full = (functools.reduce(operator.and_, each) for each in zip(*bounds, strict=True))
    xp = some.__array_namespace__()
    (start, stop), (full_start, full_stop) = _hull(some), _hull(full)
    unbroken = full.sum(-1, dtype=xp.int32) == full_stop - full_start
    return xp.stack([start, stop, full_start, xp.where(unbroken, full_stop, 0)])


def _id_spans(ids: Array, tile: int) -> tuple[Array, ...]:
    """Per tile: the least and greatest first word that is no padding, whether it holds one id, and that id."""
    tiles = ids.reshape(*ids.shape[:2], -1, tile)
    least, greatest = tiles.min(-1), tiles.max(-1)
    low = ids.__array_namespace__().where(tiles[:, 0] < 0, _INT32_MAX, tiles[:, 0]).min(-1)
    return low, greatest[:, 0], (least == greatest).all(1) & (least[:, 0] >= 0), least


def _hull(hits: Array) -> tuple[Array, Array]:
    xp = hits.__array_namespace__()
    index = xp.arange(hits.shape[-1], dtype=xp.int32)
    return xp.where(hits, index, hits.shape[-1]).min(-1), xp.where(hits, index + 1, 0).max(-1)
