"""Says which hops a ring of sequence shards must make. At hop h, shard i has the keys of shard i - h."""

from __future__ import annotations

import functools

from megattn.core.schedule import CACHE_SIZE, Axis, schedule
from megattn.masks import Mask
from megattn.masks.queries import distinct_heads

Pieces = tuple[range, ...]  # the tokens of one shard; if there are several pieces, they are equally long


@functools.lru_cache(CACHE_SIZE)
def live_hops(
    mask: Mask | None, heads: int, offset: int, queries: tuple[Pieces, ...], keys: tuple[Pieces, ...]
) -> tuple[int, ...]:
    """Returns hop 0, and each later one in which the mask lets some shard see a key."""
    later = (
        hop
        for hop in range(1, len(keys))
        if any(sees_anything(mask, heads, offset, own, keys[shard - hop]) for shard, own in enumerate(queries))
    )
    return 0, *later


@functools.lru_cache(CACHE_SIZE)
def sees_anything(mask: Mask | None, heads: int, offset: int, queries: Pieces, keys: Pieces) -> bool:
    """`heads` counts those of the whole call, and `offset` is its number of keys less its number of queries."""
    if not (queries[0] and keys[0]):
        return False
    axes = (Axis(pieces, len(pieces[0])) for pieces in (queries, keys))
    return schedule(mask, *axes, offset, distinct_heads(mask, range(heads))).live_tiles > 0
