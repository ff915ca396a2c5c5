"""Lists the blocks of scores to visit: the mask's static tables, narrowed by each batch row's documents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megattn.backends._blockwise._documents import key_ranges
from megattn.backends._call import Call
from megattn.schedule import Axis, schedule

_LAZY_DEVICES = ("xla", "meta")  # their values cannot be read, and every block adds to a compiled graph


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
        """The span that serves the batch rows of both."""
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
    queries: slice
    spans: list[Span]


class _Sizes(NamedTuple):
    queries: int  # in a strip
    grain: int  # spans start and stop at multiples of this many keys
    keys: int  # at most, in a block
    scores: int  # that a block should hold at most
    overhead: int  # the scores that could be computed in the time it takes to start a block


def strips(call: Call) -> Iterator[Strip]:
    """Strips that do not overlap. Queries that are in none see no key."""
    (batch, heads, q_len, _), (_, groups, k_len, _) = call.q.shape, call.k.shape
    sizes = _sizes(call)
    documents = _document_spans(call, sizes)
    for tile, runs in enumerate(_mask_spans(call, sizes)):
        if not runs:
            continue
        queries = slice(tile * sizes.queries, min((tile + 1) * sizes.queries, q_len))
        height = heads * (queries.stop - queries.start)
        reach = Span(runs[0].start, runs[-1].stop, 0, k_len)
        own = [reach] * batch if documents is None else [reach.within(Span(*row)) for row in documents[tile].tolist()]
        for rows, shared in _gather_rows(own, height, sizes):
            spans = [piece for run in runs for piece in _cut(run.within(shared), sizes)]
            if spans:
                scores = (rows.stop - rows.start) * height * max(span.width for span in spans)
                for part in _split(0, groups, max(groups * sizes.scores // scores, 1)):
                    yield Strip(rows, slice(*part), queries, spans)


def _sizes(call: Call) -> _Sizes:
    (_, heads, q_len, _), (_, groups, k_len, _) = call.q.shape, call.k.shape
    if call.q.device.type in _LAZY_DEVICES:
        queries, keys = (512 * -(-length // (512 * most)) for length, most in ((q_len, 8), (k_len, 4)))
        return _Sizes(queries, grain=128, keys=max(keys, 2048), scores=1 << 62, overhead=1 << 62)
    if not call.q.is_cpu:
        return _Sizes(queries=512, grain=128, keys=2048, scores=1 << 25, overhead=1 << 22)
    # A block stays in the cache. Long inputs with few heads to stack need more queries for an efficient matmul.
    queries = 128 if heads < 4 * groups and k_len > 1024 else 64
    return _Sizes(queries, grain=16, keys=max(768, (1 << 16) // (heads * q_len)), scores=1 << 18, overhead=1 << 15)


def _mask_spans(call: Call, sizes: _Sizes) -> Iterator[list[Span]]:
    """Each query tile's live keys. Runs are joined where the gap costs less than another block would."""
    mask, (batch, heads, q_len, _), k_len = call.spec.mask, call.q.shape, call.k.shape[2]
    distinct = range(heads if mask is not None and mask._varies_by_head() else 1)
    table = schedule(mask, Axis.whole(q_len, sizes.queries), Axis.whole(k_len, sizes.grain), k_len - q_len, distinct)
    gap = min(sizes.overhead // (batch * heads * sizes.queries), sizes.keys)
    for first, last in zip(table.offsets[:-1], table.offsets[1:], strict=True):
        spans: list[Span] = []
        for run in map(Span._make, np.minimum(table.runs[first:last] * sizes.grain, k_len).tolist()):
            if spans and run.start - spans[-1].stop <= gap:
                fuller = max(spans[-1], run, key=lambda span: span.full_width)
                spans[-1] = fuller._replace(start=spans[-1].start, stop=run.stop)
            else:
                spans.append(run)
        yield spans


def _document_spans(call: Call, sizes: _Sizes) -> np.ndarray | None:
    """[query tiles, B, 4]: the fields of a Span."""
    if call.q_ids is None or call.k_ids is None:
        return None
    if call.q.device.type in _LAZY_DEVICES:
        tiles = -(-call.q.shape[2] // sizes.queries)
        return np.broadcast_to([0, call.k.shape[2], 0, 0], (tiles, call.q.shape[0], 4))
    rows = zip(call.q_ids.cpu().numpy(), call.k_ids.cpu().numpy(), strict=True)
    return np.stack([key_ranges(q_ids, k_ids, sizes.queries, sizes.grain) for q_ids, k_ids in rows], axis=1)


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
    pieces = _split(span.start, span.stop, sizes.keys, sizes.grain)
    return [span.within(Span(start, stop, start, stop)) for start, stop in pieces]


def _split(start: int, stop: int, most: int, grain: int = 1) -> list[tuple[int, int]]:
    """Nearly equal parts of about `most` at most."""
    count = -((start - stop) // most)
    step = grain * -((start - stop) // (count * grain))
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]
