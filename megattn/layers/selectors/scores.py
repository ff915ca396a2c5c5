"""Scores keys and blocks for a few queries at a time, on one device's share of the queries.

Queries are [B, pieces, S, groups, ...]. XLA splits the pieces over the context axis, so that slicing S moves nothing.

Blocks count from each document's start. Slot j stands for the block that holds the row's token `j * size`, which then
starts `shift` tokens earlier. A block is thus the tail of one aligned cell and the head of the next, and nothing needs
a gather, which torch_xla would lower to S x S work.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_ON_CPU, _ON_DEVICE = 1 << 22, 1 << 28  # scores at a time


def chunks(query: Tensor, scores_each: int) -> list[slice]:
    """Cuts a piece's queries into runs whose scores are small. `scores_each` counts those of a query in one row."""
    step = max((_ON_CPU // max(len(query), 1) if query.is_cpu else _ON_DEVICE) // max(scores_each, 1), 1)
    return [slice(first, first + step) for first in range(0, query.shape[2], step)]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def token_scores(query: Tensor, weights: Tensor | None, key: Tensor) -> Tensor:
    """Returns an indexer's [B, pieces, S, groups, keys], from its query [..., heads, D] and its key [B, keys, 1, D]."""
    products = torch.einsum("bpshd,bkd->bpshk", query * query.shape[-1] ** -0.5, key[:, :, 0])
    return products if weights is None else (products.relu() * weights).sum(3, keepdim=True) * query.shape[3] ** -0.5


def is_visible(keys: range, index: Tensor, first: Tensor) -> Tensor:
    """Returns [B, pieces, S, 1, keys], for queries at `index` whose documents begin at `first`."""
    key = torch.arange(keys.start, keys.stop, dtype=index.dtype, device=index.device)
    return (key >= first[..., None, None]) & (key <= index[..., None, None])


def greatest_by_slot(scores: Tensor, shift: Tensor, size: int) -> Tensor:
    """Turns the scores of whole cells into those of their slots, and of the one slot after them."""
    if size == 1:
        return F.pad(scores, (0, 1), value=-math.inf)
    cells = scores.unflatten(-1, (-1, size))
    is_head = torch.arange(size, device=shift.device) < size - shift[..., None, None, None]
    head, tail = (torch.where(part, cells, -math.inf).amax(-1) for part in (is_head, ~is_head))
    return torch.maximum(F.pad(head, (0, 1), value=-math.inf), F.pad(tail, (1, 0), value=-math.inf))


def sums_by_slot(key: Tensor, firsts: Tensor, size: int) -> Tensor:
    """Turns whole cells of keys, [B, keys, groups, D], into the sum of each slot's block, and zeros for one more slot.

    A sum means something only if its block is complete. `firsts` says where each key's document begins.
    """
    cells, shift = key.unflatten(1, (-1, size)), shift_of(firsts[:, ::size], size)
    is_head = (torch.arange(size, device=key.device) < size - F.pad(shift, (0, 1))[..., None])[..., None, None]
    head, tail = (torch.where(part, cells, 0).sum(2) for part in (is_head[:, :-1], ~is_head[:, 1:]))
    return F.pad(head, (0, 0, 0, 0, 0, 1)) + F.pad(tail, (0, 0, 0, 0, 1, 0))


def shift_of(first: Tensor, size: int) -> Tensor:
    return (size - first % size) % size
