"""Lists the blocks of scores to visit: the mask's static tables, narrowed by each batch row's documents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megattn.backends.blockwise.reach import VALUE_BLOCK, captured_bounds, document_ranges
from megattn.core.call import Call
from megattn.core.schedule import Axis, schedule
from megattn.masks import Bounds
from megattn.masks.queries import captured_by, distinct_heads

LAZY_DEVICES = ("xla", "tpu", "meta")  # their values cannot be read, and every block adds to a compiled graph


class Span(NamedTuple):
    """The keys in [start, stop). Those in [full_start, full_stop), if any, need no mask."""

    start: int
    stop: int
    full_start: int
    full_stop: int

    def within(self, other: Span) -> Span:
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Span(
            start, stop, max(self.full_start, other.full_start, start), min(self.full_stop, other.full_stop, stop)
        )

    def cover(self, other: Span) -> Span:
        """Returns a span that serves the batch rows of both."""
        full = max(self.full_start, other.full_start), min(self.full_stop, other.full_stop)
        return Span(min(self.start, other.start), max(self.stop, other.stop), *full)

    @property
    def width(self) -> int:
        return max(self.stop - self.start, 0)

    @property
    def full_width(self) -> int:
        return max(self.full_stop - self.full_start, 0)


class Strip(NamedTuple):
    """Some queries of some batch rows and KV heads, with all the keys they may see: one block for each span."""

    rows: slice
    groups: slice
    queries: Any  # a slice, or a tensor that lists the queries of one row and group
    spans: list[Span]  # a strip with several rows has all their groups, so that its KV heads lie side by side

    @property
    def height(self) -> int:
        return int(self.queries.stop - self.queries.start) if isinstance(self.queries, slice) else len(self.queries)

    def of(self, x: Tensor) -> Tensor:
        """Returns this strip's part of a [B, G, N, Sq, size] tensor, where N query heads share each of G KV heads.

        It is a view if the queries are a slice.
        """
        if isinstance(self.queries, slice):
            return x[self.rows, self.groups, :, self.queries]
        return x[self.rows.start, self.groups.start].index_select(1, self.queries)[None, None]

    def put(self, x: Tensor, part: Tensor) -> None:
        """Writes what `of` would read."""
        x[self.rows, self.groups, :, self.queries] = part

    def unfold(self, x: Tensor) -> Tensor:
        """[rows * groups, N * queries, size] -> [rows, groups, N, queries, size]."""
        rows, groups = (part.stop - part.start for part in (self.rows, self.groups))
        return x.view(rows, groups, -1, self.height, x.shape[2])


class _Sizes(NamedTuple):
    queries: int  # in a strip
    key_block: int  # the keys in a tile of the mask's tables
    keys: int  # at most, in a block
    scores: int  # that a block should hold at most
    overhead: int  # the scores that could be computed in the time it takes to start a block


class _Reach(NamedTuple):
    """The keys that one batch row's documents leave to a tile of queries: to all of it, and to its parts before and
    after `cut`.
    """

    cut: int
    whole: Span
    before: Span
    after: Span

    def within(self, other: Span) -> _Reach:
        return _Reach(self.cut, *(span.within(other) for span in self[1:]))


def strips(call: Call) -> Iterator[Strip]:
    """Yields strips that hold every query once. A strip with no spans sees no key."""
    (_, heads, q_len, _), (_, groups, k_len, _), sizes = call.q.shape, call.k.shape, _sizes(call)
    tiles, readable = range(0, q_len, sizes.queries), call.q.device.type not in LAZY_DEVICES
    narrowed = captured_bounds(call) if readable and captured_by(call.settings.mask) else None
    for first, runs, reaches in zip(tiles, _mask_spans(call, sizes), _reaches(call, sizes), strict=True):
        tile = slice(first, min(first + sizes.queries, q_len))
        if narrowed is not None:  # which alone says what is full
            runs, live = [Span(run.start, run.stop, run.start, run.stop) for run in runs], narrowed(tile)
            own = [_live_spans(Bounds(*row), x.whole) for *row, x in zip(*live, reaches, strict=True)]
            reaches = [reach.within(_hull(spans)) for reach, spans in zip(reaches, own, strict=True)]
        for rows, queries, reach in _shape_tile(tile, _hull(runs), reaches, heads, sizes):
            parts = runs
            if narrowed is not None:
                shared = _live_spans(Bounds(live.some[rows].any(0), live.all[rows].all(0)), reach)
                gap = sizes.overhead // ((rows.stop - rows.start) * heads * sizes.queries)
                parts = [x for run in runs for x in map(run.within, _joined(shared, gap)) if x.width]
            spans = [piece for run in parts for piece in _cut(run.within(reach), sizes)]
            if spans:  # a width that fills whole vectors is faster, and the added keys are masked
                last = spans[-1]
                spans[-1] = last._replace(stop=min(last.stop + -last.width % sizes.key_block, k_len))
            scores = heads * (queries.stop - queries.start) * max((span.width for span in spans), default=1)
            most = groups if rows.stop - rows.start > 1 else max(groups * sizes.scores // scores, 1)
            for part in _split(0, groups, most):
                yield Strip(rows, slice(*part), queries, spans)


def _live_spans(bounds: Bounds, reach: Span) -> list[Span]:
    """Returns the runs of live blocks that meet `reach`, each with its longest stretch of full ones."""

    def runs(hits: np.ndarray) -> list[list[int]]:
        edges = np.flatnonzero(np.diff(hits, prepend=False, append=False)).reshape(-1, 2) * VALUE_BLOCK
        return edges[(edges[:, 0] < reach.stop) & (edges[:, 1] > reach.start)].tolist()  # type: ignore[no-any-return]

    def longest(start: int, stop: int) -> list[int]:
        return max((x for x in full if start <= x[0] < stop), key=lambda x: x[1] - x[0], default=[start, start])

    full = runs(bounds.all)
    return [Span(*run, *longest(*run)) for run in runs(bounds.some)]


def _hull(spans: list[Span]) -> Span:
    start, stop = (spans[0].start, spans[-1].stop) if spans else (0, 0)
    return Span(start, stop, start, stop)


def _joined(runs: list[Span], gap: int) -> list[Span]:
    """Joins two runs if their gap costs less than another block would."""
    spans: list[Span] = []
    for run in runs:
        if spans and run.start - spans[-1].stop <= gap:
            fuller = max(spans[-1], run, key=lambda span: span.full_width)
            spans[-1] = fuller._replace(start=spans[-1].start, stop=run.stop)
        else:
            spans.append(run)
    return spans


def _shape_tile(
    tile: slice, hull: Span, reaches: list[_Reach], heads: int, sizes: _Sizes
) -> Iterator[tuple[slice, slice, Span]]:
    """Yields (rows, queries, keys) for one tile. Batch rows with similar spans go together, and a row on its own is
    split between two documents if that saves work.
    """
    height = tile.stop - tile.start
    for rows, shared in _gather_rows([hull.within(reach.whole) for reach in reaches], heads * height, sizes):
        cut, _, before, after = reaches[rows.start]
        before, after = hull.within(before), hull.within(after)
        saved = height * shared.width - (cut - tile.start) * before.width - (tile.stop - cut) * after.width
        if rows.stop - rows.start == 1 and heads * saved > 2 * sizes.overhead:
            yield rows, slice(tile.start, cut), before
            yield rows, slice(cut, tile.stop), after
        else:
            yield rows, tile, shared


def _sizes(call: Call) -> _Sizes:
    (_, heads, q_len, _), (_, groups, k_len, _) = call.q.shape, call.k.shape
    if call.q.device.type in LAZY_DEVICES:
        queries, keys = (512 * -(-length // (512 * most)) for length, most in ((q_len, 8), (k_len, 4)))
        return _Sizes(queries, key_block=128, keys=max(keys, 2048), scores=1 << 62, overhead=1 << 62)
    if not call.q.is_cpu:
        return _Sizes(queries=512, key_block=128, keys=2048, scores=1 << 25, overhead=1 << 22)
    # A block stays in the cache. Long inputs with few heads to stack need more queries for an efficient matmul.
    queries = 128 if heads < 4 * groups and k_len > 1024 else 64
    return _Sizes(queries, key_block=16, keys=max(768, (1 << 16) // (heads * q_len)), scores=3 << 17, overhead=1 << 15)


def _mask_spans(call: Call, sizes: _Sizes) -> Iterator[list[Span]]:
    """Yields each query tile's live keys."""
    mask, (batch, heads, q_len, _), k_len = call.settings.mask, call.q.shape, call.k.shape[2]
    shard = call.settings.placed(call.q.shape)
    own = distinct_heads(mask, range(shard.first_head, shard.first_head + heads))
    queries = Axis((range(shard.first_query, shard.first_query + q_len),), sizes.queries)
    keys = Axis((range(call.keys.first_key, call.keys.first_key + k_len),), sizes.key_block)
    table = schedule(mask, queries, keys, call.keys.k_len - shard.q_len, own)
    gap = min(sizes.overhead // (batch * heads * sizes.queries), sizes.keys)
    for first, last in zip(table.offsets[:-1], table.offsets[1:], strict=True):
        yield _joined(list(map(Span._make, np.minimum(table.runs[first:last] * sizes.key_block, k_len).tolist())), gap)


def _reaches(call: Call, sizes: _Sizes) -> Iterator[list[_Reach]]:
    """Yields, for each tile of queries, the reach of each batch row's documents."""
    (batch, _, q_len, _), k_len = call.q.shape, call.k.shape[2]
    if call.operands.q_ids is None or call.operands.k_ids is None or call.q.device.type in LAZY_DEVICES:
        keys = Span(0, k_len, 0, k_len if call.operands.q_ids is None else 0)
        for first in range(0, q_len, sizes.queries):
            yield [_Reach(first, keys, keys, keys)] * batch
        return
    rows = zip(call.operands.q_ids.cpu().numpy(), call.operands.k_ids.cpu().numpy(), strict=True)
    for tile in np.stack([document_ranges(q_ids, k_ids, sizes.queries) for q_ids, k_ids in rows], axis=1):
        yield [_Reach(row[0], Span(*row[1:5]), Span(*row[5:9]), Span(*row[9:])) for row in tile.tolist()]


def _gather_rows(own: list[Span], height: int, sizes: _Sizes) -> Iterator[tuple[slice, Span]]:
    """Lets neighbouring batch rows share blocks while that wastes less than it saves."""
    first, shared = 0, own[0]
    for row, span in enumerate(own[1:], 1):
        both, count = shared.cover(span), row - first
        waste = (count + 1) * both.width - count * shared.width - span.width
        if waste * height <= sizes.overhead and (count + 1) * min(both.width, sizes.keys) * height <= sizes.scores:
            shared = both
        else:
            yield slice(first, row), shared
            first, shared = row, span
    yield slice(first, len(own)), shared


def _cut(span: Span, sizes: _Sizes) -> list[Span]:
    if span.width <= sizes.keys:
        return [span] if span.width else []
    pieces = _split(span.start, span.stop, sizes.keys, sizes.key_block)
    return [span.within(Span(start, stop, start, stop)) for start, stop in pieces]


def _split(start: int, stop: int, most: int, key_block: int = 1) -> list[tuple[int, int]]:
    """Splits a range into nearly equal parts, none much longer than `most`."""
    count = -((start - stop) // most)
    step = key_block * -((start - stop) // (count * key_block))
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]
