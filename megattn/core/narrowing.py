"""Finds the tiles that a call's own values leave live: its segment ids, and the tensors that its mask captured.

The Pallas kernels, flex and the pictures all use this code, so it takes arrays of JAX, torch or numpy. Their lengths
must be whole tiles. Bounds have the shape [B, query tiles, key blocks].
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from megattn.formulas.graph import Array, Captured, Library
from megattn.formulas.intervals import Interval
from megattn.masks import Bounds, Mask, Rectangles
from megattn.masks.queries import bounds_of

KEY_BLOCK = 128  # Keys are planned in blocks of this many, which is the width of a TPU's vector register.
MOST_RANGES = 16  # of keys, that are found on the device for one tile of queries
Values = Callable[[int], Array]  # gives the call's nth captured input at some queries and keys, or None if it cannot


def shared_documents(q_ids: Array, k_ids: Array, tile: int, xp: Any) -> Bounds:
    """Says which tiles hold pairs from one document. A tile can hold some only if its two ranges of ids overlap.

    The ids are [B, words, S], where a TPU needs two words for a 64-bit id. `xp` is the arrays' library.
    """
    q_low, q_high, q_uniform, q_first = (x[..., :, None] for x in _id_ranges(q_ids, tile, xp))
    k_low, k_high, k_uniform, k_first = (x[..., None, :] for x in _id_ranges(k_ids, KEY_BLOCK, xp))
    return Bounds((q_low <= k_high) & (k_low <= q_high), q_uniform & k_uniform & (q_first == k_first).all(1))


def allowed_by_values(mask: Mask, indices: Sequence[Array], offset: int, values: Values, library: Library) -> Bounds:
    """Bounds a mask that reads captured tensors, from their least and greatest value in each tile, over all heads.

    `indices` holds the batch rows [B], the queries [tiles, tile] and the keys [blocks, block], counted in the whole
    call. `values` gives a captured input at those indices, as [B or 1, H or 1, queries or 1, keys or 1].
    """
    (rows, queries, keys), xp = indices, library.module

    def span(place: int) -> Interval | None:
        if (x := values(place)) is None:
            return None
        tall, wide = min(x.shape[2], queries.shape[1]), min(x.shape[3], keys.shape[1])
        tiles = x.reshape(*x.shape[:2], -1, tall, x.shape[3] // wide, wide)
        return Interval(xp.amin(tiles, (1, 3, 5)), xp.amax(tiles, (1, 3, 5)))

    edges = queries[:, :1], queries[:, -1:], keys[:, 0], keys[:, -1]
    found = bounds_of(mask, Rectangles(None, *edges, offset, rows[:, None, None], library, span))
    return Bounds(*(xp.broadcast_to(x, (len(rows), len(queries), len(keys))) for x in found))


def values_at(captured: Sequence[tuple[Array, Captured]], queries: Array, keys: Array, k_len: int) -> Values:
    """Returns the `values` for `allowed_by_values`, from captured inputs that cover all tokens.

    A table by distance is left unknown, since spreading it over the tiles would take a value for every pair.
    """

    def values(place: int) -> Array:
        x, kind = captured[place]
        return None if kind.along == "diagonal" else kind.at(x, queries.reshape(-1), keys.reshape(-1), k_len)

    return values


def key_ranges(bounds: Sequence[Bounds], count: int = 1) -> Array:
    """Returns, for each query tile, `count` runs of key blocks that cover what all the bounds leave live.

    The result is int32 [4, B, tiles, count]: start, stop, full_start and full_stop. The last run spans any more gaps.
    """
    some, full = (functools.reduce(operator.and_, each) for each in zip(*bounds, strict=True))
    xp = some.__array_namespace__()
    some, full = some[..., None, :], full[..., None, :]
    if count > 1:
        opens = some & ~(xp.roll(some, 1, -1) & (xp.arange(some.shape[-1]) > 0))
        own = xp.minimum(opens.cumsum(-1, dtype=xp.int32), count) == xp.arange(1, count + 1)[:, None]
        some, full = some & own, full & own
    (start, stop), (full_start, full_stop) = _hull(some), _hull(full)
    unbroken = full.sum(-1, dtype=xp.int32) == full_stop - full_start
    return xp.stack([start, stop, full_start, xp.where(unbroken, full_stop, 0)])


def _id_ranges(ids: Array, tile: int, xp: Any) -> tuple[Array, ...]:
    """Returns, for each tile, the least and greatest first word apart from padding, whether the tile holds a single
    id, and that id."""
    tiles = ids.reshape(*ids.shape[:2], -1, tile)
    least, greatest = xp.amin(tiles, -1), xp.amax(tiles, -1)
    low = xp.amin(xp.where(tiles[:, 0] < 0, xp.iinfo(ids.dtype).max, tiles[:, 0]), -1)
    return low, greatest[:, 0], (least == greatest).all(1) & (least[:, 0] >= 0), least


def _hull(hits: Array) -> tuple[Array, Array]:
    xp = hits.__array_namespace__()
    index = xp.arange(hits.shape[-1], dtype=xp.int32)
    return xp.where(hits, index, hits.shape[-1]).min(-1), xp.where(hits, index + 1, 0).max(-1)
