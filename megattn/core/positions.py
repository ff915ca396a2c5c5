"""Works out where each token stands in its document. Shapes are static, and nothing is read to the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SPAN = 1 << 31  # Two numbers share one int64 as high * _SPAN + low, so that one sort carries both.
_MOST_COMPARED, _COMPARED_AT_ONCE = 16384, 1024  # tokens of a row
BRANCHES = (
    "position_ids fall back, but not to the row's first position, so either a document starts there or the mask "
    "decides what those tokens see: pass segment_ids too, with zeros to leave it to the mask"
)


class Places(NamedTuple):
    """Describes some queries or keys. Each member is integers [B or 1, S]."""

    segment_ids: Tensor | None
    positions: Tensor  # within the document
    lengths: Tensor | None = None  # of each token's document, if RoPE needs them
    ranks: Tensor | None = None  # the earlier tokens of its document, if a cache's mask needs them


def segments_from_positions(positions: Tensor) -> Tensor:
    """Starts a new document wherever the position fails to rise."""
    restarts = (positions <= positions.roll(1, 1)).to(torch.int32)  # A slice would make torch.export refuse length 2.
    return restarts.cumsum(1, dtype=torch.int32) - restarts[:, :1]


def branches(positions: Tensor, real: Tensor | None = None) -> Tensor:
    """Says where a position falls back, but not to the row's first one, as it does for each completion of a prompt."""
    falls = (positions <= positions.roll(1, 1)) & (torch.arange(positions.shape[1], device=positions.device) > 0)
    if real is None:
        return falls & (positions > positions[:, :1])
    first = torch.where(real & (real.int().cumsum(1) == 1), positions, 0).sum(1, keepdim=True)
    return falls & real & real.roll(1, 1) & (positions > first)


def positions_from_segments(segment_ids: Tensor) -> Tensor:
    """For each token, how many earlier ones have its id. So a document in several pieces keeps counting.

    A TPU sorts slowly, and compares short rows pair by pair in one fused pass. Otherwise this sorts each document's
    tokens together, counts along the runs, and puts the counts back.
    """
    if _is_static(segment_ids) and 0 < segment_ids.shape[1] <= _MOST_COMPARED:
        return _count_earlier(segment_ids)
    ids, order = segment_ids.sort(dim=1, stable=True)
    return _put_back(torch.arange(ids.shape[1], device=ids.device) - _run_starts(ids), order)


def ranks_among_keys(q_ids: Tensor, k_ids: Tensor, places: Tensor) -> Tensor:
    """For each query, how many keys before its place have its id. `places` [B or 1, Sq] must not fall along a row.

    A place outside the keys counts on from the nearer end.
    """
    k_len, rows = k_ids.shape[1], torch.arange(len(k_ids), device=k_ids.device)[:, None]
    keys = torch.arange(k_len, device=k_ids.device).expand(len(k_ids), -1)
    order = torch.cat([2 * keys + 1, 2 * places.expand(len(k_ids), -1)], 1).sort(dim=1, stable=True).indices
    merged = _put_back(positions_from_segments(torch.cat([k_ids, q_ids], 1)[rows, order]), order)
    return merged[:, k_len:] - positions_from_segments(q_ids) + (places - places.clamp(0, k_len))


def document_lengths(segment_ids: Tensor | None, positions: Tensor) -> Tensor:
    """For each token, one more than the greatest position in its document."""
    if segment_ids is None:
        return positions.amax(1, keepdim=True).expand_as(positions) + 1
    ids, order = segment_ids.sort(dim=1, stable=True)
    labels = _put_back(_run_starts(ids), order)  # Unlike the ids, these leave room for a position beside them.
    # In this order each document's greatest position comes first, and is below no earlier token's key.
    top = _SPAN - 1
    keys, order = (labels * _SPAN + (top - positions.long().clamp(0, top))).sort(dim=1)
    firsts = torch.where(keys | top != keys.roll(1, 1) | top, keys, 0)
    firsts = torch.cat([keys[:, :1], firsts[:, 1:]], 1)
    return _put_back(top - (_running_max(firsts) & top), order) + 1


def run_firsts(segment_ids: Tensor) -> Tensor:
    """For each token, the index at which its run of equal ids starts. Each padded token is a run of its own."""
    is_first = (segment_ids != segment_ids.roll(1, 1)) | (segment_ids < 0)
    return _running_max(is_first * torch.arange(is_first.shape[1], dtype=torch.int32, device=is_first.device))


def is_in_pieces(segment_ids: Tensor) -> Tensor:
    """For each row, whether some document stops and later goes on."""

    def runs(ids: Tensor) -> Tensor:
        return ((ids >= 0) & (ids != torch.cat([torch.full_like(ids[:, :1], -1), ids[:, :-1]], 1))).sum(1)

    signed = segment_ids if segment_ids.dtype.is_signed else segment_ids.long()
    return runs(signed) > runs(signed.sort(dim=1).values)


def _is_static(x: Tensor) -> bool:
    """torch_xla lowers gather, scatter and cummax to S x S work. Elsewhere the length may be symbolic."""
    return x.device.type in ("xla", "tpu")


def _count_earlier(ids: Tensor) -> Tensor:
    index, counts = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device), []
    for first in range(0, ids.shape[1], _COMPARED_AT_ONCE):
        own, before = slice(first, first + _COMPARED_AT_ONCE), slice(first + _COMPARED_AT_ONCE)
        is_earlier = (ids[:, before, None] == ids[:, None, own]) & (index[before, None] < index[own])
        counts.append(is_earlier.sum(1, dtype=torch.int32))
    return torch.cat(counts, 1).long()


def _run_starts(ids: Tensor) -> Tensor:
    """For sorted ids, returns the index at which each one's run of equal ids starts."""
    if not _is_static(ids):
        return torch.searchsorted(ids.contiguous(), ids.contiguous())
    return _running_max(torch.where(ids != ids.roll(1, 1), torch.arange(ids.shape[1], device=ids.device), 0))


def _put_back(values: Tensor, order: Tensor) -> Tensor:
    """Undoes a sort. The values must be from 0 to _SPAN - 1."""
    if not _is_static(order):
        return torch.empty_like(order).scatter(1, order, values)
    return (order * _SPAN + values).sort(dim=1).values & (_SPAN - 1)


def _running_max(x: Tensor) -> Tensor:
    """Returns `x.cummax(1)` for x >= 0, in log2(S) steps."""
    if not _is_static(x):
        return x.cummax(1).values
    shift = 1
    while shift < x.shape[1]:
        x = torch.maximum(x, F.pad(x[:, :-shift], (shift, 0)))
        shift *= 2
    return x
