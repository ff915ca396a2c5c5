"""Scores keys and blocks for a few queries at a time, and picks each token's best blocks in one custom op."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.backends.saved_activations import run_or_replay
from megattn.core.torch_compat import keeping_views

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


@torch.library.custom_op("megattn::choose_blocks", mutates_args=())
def choose_blocks(
    query: Tensor,
    weights: Tensor | None,
    key: Tensor,
    index: Tensor,
    first: Tensor,
    key_firsts: Tensor | None,
    in_pieces: Tensor | None,
    size: int,
    count: int,
    local: int,
    opening: int,
    in_order: bool,
) -> Tensor:
    """Returns the first key of each chosen block, or -1, as int32 [B, pieces, S, groups, count].

    Args:
        query, weights, key: As `scores.token_scores` takes them. MoBA's query and key have a head for each group.
        index, first: Each query's place among the keys, and that of its document's first token.
        key_firsts: For MoBA, where each key's document begins. With None, a block scores as its best key does.
        in_pieces: The rows in which a document stops and later goes on. The CPU refuses them here.
        size, count, local, opening: The selector's block_size, blocks, local_blocks and first_blocks.
        in_order: Whether query i is key i, so that later keys need no scores.
    """
    if in_pieces is not None and in_pieces.is_cpu and in_pieces.any():
        raise ValueError(
            f"a document in row {int(in_pieces.nonzero()[0, 0])} stops and later goes on, but a selector counts blocks "
            "from a document's start: keep each document's tokens together, with padding only between documents"
        )

    arguments = query, weights, key, index, first, key_firsts, size, count, local, opening, in_order
    with torch.autocast(query.device.type, enabled=False):
        return run_or_replay(lambda: [keeping_views(_choose)(*arguments)], is_attention=False)[0]


def _choose(
    query: Tensor,
    weights: Tensor | None,
    key: Tensor,
    index: Tensor,
    first: Tensor,
    key_firsts: Tensor | None,
    size: int,
    count: int,
    local: int,
    opening: int,
    in_order: bool,
) -> Tensor:
    extra = -key.shape[1] % size
    keys = F.pad(widened(key), (0, 0, 0, 0, 0, extra))
    if key_firsts is not None:
        keys = sums_by_slot(keys, F.pad(key_firsts, (0, extra)), size)
    found = [_empty(query[:, :, :0], weights, count)]
    for run in chunks(query, query.shape[3] * keys.shape[1]):
        own, places = widened(query[:, :, run]), (index[:, :, run], first[:, :, run])
        cells = _cells_in_reach(*places, min(run.stop if in_order else math.inf, key.shape[1]), size)
        if key_firsts is not None:
            by_slot = torch.einsum("bpsgd,bngd->bpsgn", own, keys[:, cells.start : cells.stop + 1])
        else:
            span = range(cells.start * size, cells.stop * size)
            gains = None if weights is None else widened(weights[:, :, run])
            by_key = token_scores(own, gains, keys[:, span.start : span.stop])
            by_key = torch.where(is_visible(span, *places), by_key, -math.inf)
            by_slot = greatest_by_slot(by_key, shift_of(places[1], size), size)
        found.append(_best(by_slot, cells.start, *places, size, count, local, opening))
    return torch.cat(found, 2)


@choose_blocks.register_fake
def _shape(query: Tensor, weights: Tensor | None, *rest: object) -> Tensor:
    return _empty(query, weights, rest[-4])  # type: ignore[arg-type]


def _empty(query: Tensor, weights: Tensor | None, count: int) -> Tensor:
    return query.new_zeros((*query.shape[:3], query.shape[3] if weights is None else 1, count), dtype=torch.int32)


def _cells_in_reach(index: Tensor, first: Tensor, stop: float, size: int) -> range:
    """Only a CPU's positions can be read without a wait."""
    if index.is_cpu and index.numel():
        return range(int(first.min()) // size, int(index.max()) // size + 1)
    return range(math.ceil(stop / size))


def _best(
    by_slot: Tensor, first_slot: int, index: Tensor, first: Tensor, size: int, count: int, local: int, opening: int
) -> Tensor:
    """Among equal scores the earlier block wins, whatever the number of slots."""
    index, first = index[..., None, None], first[..., None, None]
    origin = first_slot * size - shift_of(first, size)
    starts = origin + size * torch.arange(by_slot.shape[-1], dtype=index.dtype, device=index.device)
    is_forced = (starts > index - local * size) | (starts < first + opening * size)
    by_slot = torch.where(is_forced, math.inf, by_slot.clamp(min=torch.finfo(by_slot.dtype).min))
    by_slot = torch.where((starts >= first) & (starts <= index), by_slot, -math.inf)
    starts = origin + size * by_slot.sort(dim=-1, descending=True, stable=True).indices[..., :count].int()
    starts = torch.where((starts >= first) & (starts <= index), starts, -1).int()
    return F.pad(starts, (0, count - starts.shape[-1]), value=-1)
