"""What a model asks of one attention call, with its cached keys lined up and its dense masks read.

Most dense masks turn out to describe only documents and padding, which need no S x S operand.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megattn import masks
from megattn.formulas.tracing.binding import as_function, fitted
from megattn.masks import Mask
from megattn.masks.pairs import Pairs
from megattn.masks.queries import varies_by_head
from megattn.parallel import Sharding
from megattn.swap.documents import Ids, joined_ids, unless_uniform

_NO_LIBRARY: Any = None
_HIDDEN = -9e3  # models hide a key by adding -10,000 or less, which bfloat16 rounds to -9,984
_readings = WeakIdKeyDictionary()  # caches each mask's reading, so that the layers do not all analyse it again


@dataclass(frozen=True)
class Request:
    q: Tensor  # [B, H, Sq, D]
    k: Tensor
    v: Tensor
    mask: Mask | None = None
    ids: Ids | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    score_mod: Any = None
    bias: Tensor | None = None  # added to the scores; broadcasts to [B, H, Sq, Sk]
    visible: Tensor | None = None  # a boolean mask of that shape, which `mask` and `ids` cannot express
    slot: int | Tensor | None = None  # the first query's index among the keys; None puts the last at the last key
    dropped: int = 0  # keys before the first, which a sliding cache has forgotten
    dropped_ids: Tensor | None = None  # [B, dropped], the ids that they had, if the mask counts tokens
    blocks: Tensor | None = None  # [B, dropped + Sk]: tokens with one number from 0 up, as of an image, also look ahead
    cross: bool = False  # the queries have no place among the keys
    sharding: Sharding | None = None  # the model's own; q, k and v are then in its token order, and the rest is not
    own_mod: Any = None  # a score_mod of the model's, which comes before any override.
    needs_stats: bool = False
    parents: Tensor | None = None  # of the segments in `ids`

    @property
    def first_query(self) -> int | Tensor:
        return self.k.shape[2] - self.q.shape[2] if self.slot is None else self.slot

    def ids_or_zeros(self) -> Ids:
        if self.ids is not None:
            return self.ids
        q_ids, k_ids = (x.new_zeros(1, x.shape[2], dtype=torch.int32) for x in (self.q, self.k))
        return q_ids, k_ids


def lined_up(request: Request, absolute: bool) -> tuple[Request, Tensor | None]:
    """Returns an equivalent request whose last query sits at its last key, and the rows of the output to keep, or None
    for all.

    With `absolute`, the indices also become positions in the whole sequence. No offset is read back from the device.
    """
    mask, slot, q_len = request.mask, request.first_query, request.q.shape[2]
    if request.cross or (mask is None and not absolute):
        return request, None
    if absolute and q_len == request.k.shape[2] and not request.dropped:
        return request, None
    if not absolute and not isinstance(slot, Tensor):
        return _without_keys_from(request, slot + q_len), None
    if not absolute and q_len == 1 and mask is not None and not varies_by_head(mask):
        return _with_mask_in_ids(request, mask), None
    return _squared(request)


def _without_keys_from(request: Request, end: int) -> Request:
    """Leaves out the slots that a static cache has yet to fill."""
    if end >= request.k.shape[2]:
        return request
    ids = request.ids and (request.ids[0], request.ids[1][:, :end])
    bias, visible = (None if x is None else x[..., :end] for x in (request.bias, request.visible))
    return replace(request, k=request.k[:, :, :end], v=request.v[:, :, :end], ids=ids, bias=bias, visible=visible)


def _with_mask_in_ids(request: Request, mask: Mask) -> Request:
    """For a single query, the keys that the mask hides can become padding."""
    q_ids, k_ids = request.ids_or_zeros()
    keys = torch.arange(k_ids.shape[1], device=k_ids.device)
    # torch.compile cannot trace the default library, which is numpy's. Masks that depend only on distance use none.
    seen = mask.allows(Pairs(0, 0, request.first_query, keys, 0, library=_NO_LIBRARY)) & (keys <= request.first_query)
    return replace(request, mask=None, ids=(q_ids, torch.where(seen, k_ids, -1)))


def _squared(request: Request) -> tuple[Request, Tensor]:
    """Returns a request with one query and one key for each position. Those that the call lacks become padding, whose
    tiles are skipped.
    """
    (q_ids, k_ids), dropped = request.ids_or_zeros(), request.dropped
    length = dropped + k_ids.shape[1]
    rows = torch.arange(q_ids.shape[1], device=q_ids.device) + request.first_query + dropped

    def spread(x: Tensor, dim: int, fill: int) -> Tensor:
        return x.new_full((*x.shape[:dim], length, *x.shape[dim + 1 :]), fill).index_copy(dim, rows, x)

    def dense(x: Tensor | None) -> Tensor | None:
        if x is not None and x.shape[3] > 1:
            x = F.pad(x, (dropped, 0))
        return x if x is None or x.shape[2] == 1 else spread(x, 2, 0)

    if request.dropped_ids is None:
        k_ids = F.pad(k_ids, (dropped, 0), value=-1)
    else:  # The mask cannot reach these keys, but has to count them.
        k_ids = torch.cat([request.dropped_ids.to(k_ids.dtype), k_ids.expand(len(request.dropped_ids), -1)], 1)
    ids = spread(q_ids, 1, -1), torch.where(torch.arange(length, device=rows.device) <= rows[-1], k_ids, -1)
    k, v = (F.pad(x, (0, 0, dropped, 0)) if dropped else x for x in (request.k, request.v))
    bias, visible = dense(request.bias), dense(request.visible)
    return replace(request, q=spread(request.q, 2, 0), k=k, v=v, ids=ids, bias=bias, visible=visible), rows


class _Reading(NamedTuple):
    """What a dense mask amounts to: `mask` and `ids` if they can express it, or else the dense `visible`."""

    mask: masks.Mask | None = None
    ids: Ids | None = None
    visible: Tensor | None = None
    is_bias: bool = False


class _Question(NamedTuple):
    """Everything besides the tensor itself that determines how a dense mask is read."""

    true_hides: bool
    q_len: int
    k_len: int
    diagonal: int  # the last key that a causal mask shows to the first query


def with_dense_mask(request: Request, dense: Any, true_hides: bool = False) -> Request:
    """Returns the request, restricted by a boolean or additive mask that broadcasts to [B, H, Sq, Sk]."""
    check_dense_shape("attention_mask", dense, request)
    if dense.dtype != torch.bool and not dense.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be boolean or additive floats, got {dense.dtype}")
    q_len, k_len = request.q.shape[2], request.k.shape[2]
    diagonal = k_len - q_len if request.cross else min(int(request.first_query), k_len - q_len)
    reading = _reading(dense, _Question(true_hides, q_len, k_len, diagonal))
    if reading.is_bias:
        bias = dense.masked_fill(dense <= _HIDDEN, 0)
        request = replace(request, bias=bias if request.bias is None else request.bias + bias)
    ids = joined_ids(request.ids, reading.ids)
    return replace(request, mask=_both(request.mask, reading.mask), ids=ids, visible=reading.visible)


def visible_in(dense: Tensor) -> Tensor:
    """Returns what an additive mask leaves visible, or a boolean one in which True means visible."""
    return ~(dense <= _HIDDEN) if dense.is_floating_point() else dense.bool()


def check_dense_shape(name: str, dense: Any, request: Request) -> None:
    whole = (*request.q.shape[:3], request.k.shape[2])
    shape = tuple(dense.shape) if isinstance(dense, Tensor) else ()
    if len(shape) != 4 or any(size not in (1, full) for size, full in zip(shape, whole, strict=True)):
        raise ValueError(f"{name} must be a 4-D tensor that broadcasts to {whole}, got {shape or type(dense).__name__}")


def as_mods(request: Request) -> tuple[masks.Mask | None, Any]:
    """Returns the request's mask and score_mod, extended to look up the request's dense mask and bias."""
    mask = request.mask if request.visible is None else _both(request.mask, masks.from_mod(_lookup(request.visible)))
    if request.bias is None and request.own_mod is None:
        return mask, request.score_mod
    bias = None if request.bias is None else _lookup(request.bias)
    sizes = (*request.q.shape[:3], request.k.shape[2])
    mods = [as_function(fitted(mod, sizes)) for mod in (request.own_mod, request.score_mod) if mod is not None]

    def score_mod(score: Tensor, *indices: Tensor) -> Any:
        score = score if bias is None else score + bias(*indices)
        for mod in mods:
            score = mod(score, *indices)
        return score

    return mask, score_mod


def _lookup(dense: Tensor) -> Callable[..., Tensor]:
    """Returns a function of (b, h, q_idx, kv_idx) that indexes `dense`, and broadcasts its dimensions of size 1."""
    full = [dim for dim in range(4) if dense.shape[dim] > 1]
    table = dense.squeeze()
    return lambda *indices: table[tuple(indices[dim] for dim in full)]


def _both(first: masks.Mask | None, second: masks.Mask | None) -> masks.Mask | None:
    return second if first is None else first if second is None else first & second


@torch.compiler.disable
def _reading(dense: Tensor, question: _Question) -> _Reading:
    if dense.is_inference():  # an inference tensor has no version, so the cache would miss a change in place
        return _read(dense, question)
    key = dense._version, dense.requires_grad, question
    if dense not in _readings or _readings[dense][0] != key:
        _readings[dense] = key, _read(dense, question)
    reading: _Reading = _readings[dense][1]
    return reading


def _read(dense: Tensor, question: _Question) -> _Reading:
    if not dense.is_floating_point():
        return _read_visible(dense != question.true_hides, question)
    visible = visible_in(dense)
    is_bias = dense.requires_grad or bool((visible & (dense != 0)).any())
    return _read_visible(visible, question)._replace(is_bias=is_bias)


def _read_visible(visible: Tensor, question: _Question) -> _Reading:
    if (visible == visible[:, :1]).all():
        visible = visible[:, :1]
        rows = visible[:, 0].expand(-1, -1, question.k_len)
        q_ids, k_ids = _guess_ids(rows)
        together = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] >= 0)
        ids = unless_uniform((q_ids.expand(-1, question.q_len), k_ids))
        if (together == rows).all():
            return _Reading(None, ids)
        if rows.shape[1] == question.q_len and (together.tril(question.diagonal) == rows).all():
            return _Reading(masks.causal(), ids)
        if rows.shape[1] == question.q_len and (window := _read_window(rows, question)) is not None:
            return window
    return _Reading(visible=visible)


def _read_window(rows: Tensor, question: _Question) -> _Reading | None:
    """Takes the widest reach for the window, and starts a document where a query misses the key before its own."""
    (q_len, k_len), first = rows.shape[1:], question.diagonal
    if first < 0 or first + q_len != k_len or not rows.any():
        return None
    seen, places = rows.any(0).to(torch.uint8), torch.arange(first, k_len, device=rows.device)
    reaches = places - seen.argmax(1), k_len - 1 - seen.flip(1).argmax(1) - places
    left, right = (max(int((reach * seen.amax(1)).max()), 0) for reach in reaches)
    follows = F.pad(rows.diagonal(first - 1, 1, 2), (int(first == 0), 0))
    q_ids = torch.where(rows.diagonal(first, 1, 2), (~follows).int().cumsum(1, dtype=torch.int32) * (left > 0), -1)
    k_ids = torch.cat([torch.where(rows[:, 0, :first], q_ids[:, :1], -1), q_ids], 1)
    together = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] >= 0)
    if not (together.tril(first + right).triu(first - left) == rows).all():
        return None
    reached = k_ids.clone()
    reached[:, : max(first - left, 0)] = q_ids[:, :1]  # The window hides those, and a wider one would not.
    return _Reading(masks.window(left, right), unless_uniform((q_ids, reached)))


def _guess_ids(rows: Tensor) -> Ids:
    """Guesses the segment ids behind a boolean mask `rows` [B, Sq, Sk]. The caller must verify the guess.

    If the mask describes documents, then the first key that a query sees identifies the query's document.
    """
    q_ids = torch.where(rows.any(2), rows.to(torch.uint8).argmax(2).to(torch.int32), -1)
    return q_ids, torch.where(rows, q_ids[:, :, None], -1).amax(1)
