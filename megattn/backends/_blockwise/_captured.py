"""Finds the keys that a tile of queries can reach, from the values that a mask_mod captured."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from megattn._formula.intervals import Interval
from megattn.backends._call import Call
from megattn.masks._base import Rectangles
from megattn.masks._mods import captured_by

_GRAIN = 64


def captured_ranges(call: Call) -> Callable[[slice], list[list[int]]]:
    """A function from a tile of queries to each batch row's (start, stop, full_start, full_stop), for all heads."""
    mask, shard, batch, k_len = call.spec.mask, call.spec.placed(call.q.shape), call.q.shape[0], call.k.shape[2]
    assert mask is not None
    starts = np.arange(0, k_len, _GRAIN)
    stops = np.minimum(starts + _GRAIN, k_len)

    def ends(x: np.ndarray) -> Interval:
        """[B or 1, queries or 1, grains or 1]."""
        edges = starts if x.shape[3] > 1 else starts[:1]
        return Interval(np.minimum.reduceat(x.min(1), edges, 2), np.maximum.reduceat(x.max(1), edges, 2))

    places = [place for place in captured_by(mask) if call.spec.captured[place].along != "diagonal"]
    known = {place: ends(call.captured[place].detach().cpu().numpy()) for place in places}

    def hull(hits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(hits, starts, k_len).min(1), np.where(hits, stops, 0).max(1)

    def ranges(tile: slice) -> list[list[int]]:
        first, stop = shard.first_query + tile.start, shard.first_query + tile.stop

        def span(place: int) -> Interval | None:
            if place not in known:
                return None
            low, high = (x[:, first:stop] if x.shape[1] > 1 else x for x in known[place])
            return Interval(low.min(1), high.max(1))

        rows = shard.first_row + np.arange(batch)[:, None]
        edges = np.array([first]), np.array([stop - 1]), starts, stops - 1
        area = Rectangles(None, *edges, k_len - shard.q_len, rows, captured=span)
        some, full = (np.broadcast_to(x, (batch, len(starts))) for x in mask._bounds(area))
        full_start, full_stop = hull(full)
        unbroken = (full * (stops - starts)).sum(1) == full_stop - full_start
        return np.stack([*hull(some), full_start, full_stop * unbroken], axis=1).tolist()

    return ranges
