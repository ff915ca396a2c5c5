"""Tells the masks where the tokens stand: in their documents, and at the positions that `q_offset` or a cache gives.

The places reach the back ends as captured inputs, like the tensors that a mod reads. So new ones need no new program,
and nothing is read to the host.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megattn.core.call import Call
from megattn.core.positions import positions_from_segments, ranks_among_keys
from megattn.formulas.tracing.binding import BuiltInMod, as_function, fitted
from megattn.masks import Mask, from_mod
from megattn.masks.base import MAX_LENGTH
from megattn.masks.by_document import by_document, counts_tokens
from megattn.masks.queries import as_mod, check_fits
from megattn.masks.selection import around_selections

Place = Callable[[Any, Any], Any]  # takes a batch row and an index, and returns the position
Ids = tuple[Tensor, Tensor]  # of all queries and of all keys, in their natural order


def within_documents(call: Call, ids: Ids, known: tuple[Tensor, Tensor] | None = None) -> Call:
    """Returns the call with a mask that counts from the start of each document. Its mods must be traced already.

    `known` says where each query and each key stands in its document, if that does not follow from the ids.
    """
    (q_ids, k_ids), mask = ids, call.settings.mask
    assert mask is not None
    of_keys = positions_from_segments(k_ids) if known is None else known[1]

    def ranks(side: str) -> Tensor:
        if known is not None and side != "keys":
            return known[0]
        if side == "keys" or q_ids is k_ids:
            return of_keys
        if side == "queries":
            return positions_from_segments(q_ids)
        return ranks_among_keys(q_ids, k_ids, query_places(call.q, k_ids.shape[1], None))

    mask, added = by_document(mask, q_ids, k_ids, ranks, len(call.operands.captured))
    call = call.with_settings(mask=mask, captured=(*call.settings.captured, *[kind for _, kind in added]))
    return call.with_operands(captured=(*call.operands.captured, *[x.int() for x, _ in added]))


def placed(
    mask: Mask | None,
    score_mod: Any,
    q: Tensor,
    of_query: Place,
    of_key: Place,
    length: int,
    ranks: tuple[Tensor, Tensor] | None = None,
) -> tuple[Mask | None, Any]:
    """Returns the mask and the score_mod, changed to see positions in a sequence of `length` where they saw indices.

    `ranks` says where each query and each key stands in its document. Without it, the whole sequence is one document.
    """

    def moved(function: Callable[..., Any], counts: bool = False) -> Callable[..., Any]:
        def mod(*arguments: Any) -> Any:
            *score, b, h, q_idx, kv_idx = arguments
            own = (ranks[0][b, q_idx], ranks[1][b, kv_idx]) if counts and ranks is not None else ()
            return function(*score, b, h, of_query(b, q_idx), of_key(b, kv_idx), *own)

        return mod

    def moved_mask(part: Mask) -> Mask:
        return from_mod(moved(as_mod(part, functools.partial(torch.as_tensor, device=q.device)), counts_tokens(part)))

    if mask is not None:
        check_fits(mask, q.shape[1], length, length, q.shape[0])
        # A selection has a row for each query of the call, wherever that query lies.
        mask = around_selections(mask, moved_mask, lambda part: part)
    if isinstance(score_mod, BuiltInMod):
        score_mod = fitted(score_mod, (*q.shape[:2], length, length))
    return mask, moved(as_function(score_mod)) if callable(score_mod) else score_mod


def with_offset(
    mask: Mask | None, score_mod: Any, q: Tensor, k: Tensor, q_offset: Any, ids: Ids | None
) -> tuple[Mask | None, Any]:
    """Returns the mask and the score_mod for queries whose first one is at `q_offset` among the keys."""
    offset = _checked_offset(q_offset, q)
    ranks = None
    if ids is not None:
        ranks = ranks_among_keys(*ids, query_places(q, k.shape[2], offset)), positions_from_segments(ids[1])

    def of_query(b: Any, index: Any) -> Any:
        return index + (offset if isinstance(offset, int) else offset[b])

    return placed(mask, score_mod, q, of_query, at_index, k.shape[2], ranks)


def query_places(q: Tensor, k_len: int, q_offset: Any) -> Tensor:
    """Returns each query's index among the keys, as [B or 1, Sq]."""
    places = torch.arange(q.shape[2], device=q.device)[None]
    if q_offset is None:
        return places + (k_len - q.shape[2])
    offset = _checked_offset(q_offset, q)
    return places + (offset if isinstance(offset, int) else offset[:, None])


def at_index(_: Any, index: Any) -> Any:
    return index


def _checked_offset(q_offset: Any, q: Tensor) -> int | Tensor:
    """Returns an integer, or a tensor with one for each row."""
    if not isinstance(q_offset, Tensor):
        if isinstance(q_offset, bool) or not hasattr(q_offset, "__index__"):
            raise TypeError(f"q_offset must be an integer, or a tensor of integers, got {q_offset!r}")
        offset = q_offset if isinstance(q_offset, int) else operator.index(q_offset)
        if not -MAX_LENGTH <= offset <= MAX_LENGTH:
            raise ValueError(f"q_offset must be from {-MAX_LENGTH} to {MAX_LENGTH}, got {offset}")
        return offset
    if q_offset.is_floating_point() or q_offset.is_complex() or q_offset.dtype == torch.bool:
        raise TypeError(f"q_offset must be an integer, or a tensor of integers, got {q_offset.dtype}")
    if q_offset.dim() > 1 or q_offset.numel() not in (1, q.shape[0]):
        raise ValueError(f"q_offset must have the shape (), (1,) or {(q.shape[0],)}, got {tuple(q_offset.shape)}")
    if q_offset.device != q.device:
        raise ValueError(f"q_offset is on {q_offset.device} but q is on {q.device}: move them to one device")
    return q_offset.reshape(-1).expand(q.shape[0])
