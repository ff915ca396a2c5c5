"""What a model asks of one attention call, and how cached keys are lined up with it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.masks import Mask
from megattn.masks.pairs import Pairs
from megattn.masks.queries import varies_by_head
from megattn.parallel import Sharding
from megattn.swap._documents import Ids

_NO_LIBRARY: Any = None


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
