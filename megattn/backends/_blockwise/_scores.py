"""One block of scores: product, softcap, mask and dropout. Both passes compute it with this code.

The N query heads of a KV head are folded into the rows of one matmul, so a tensor over queries is
[B, G, Sq * N, size], with the heads of one query side by side. Scores are in units of log 2, for exp2.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megattn._dropout import keeps
from megattn.backends._blockwise._plan import Span, Strip
from megattn.backends._call import Call
from megattn.masks._base import Pairs

LOG2_E = math.log2(math.e)
_LEAST_FULL = 64  # fewer keys that need no mask are not worth the extra operators


class Block(NamedTuple):
    scores: Tensor  # [rows, groups, queries * N, keys], -inf where hidden; the caller may overwrite it
    kept: Tensor | None  # 0 where dropout takes the weight, else 1
    tanh: Tensor | None  # the softcap's


class Scorer:
    """A call's inputs in the folded layout and the working precision."""

    def __init__(self, call: Call) -> None:
        self.call, self.spec, self.device = call, call.spec, call.q.device
        self.dtype = torch.promote_types(call.q.dtype, torch.float32)
        (batch, heads, q_len, _), (_, self.groups, k_len, _) = call.q.shape, call.k.shape
        self.stacked = heads // self.groups
        self.unit = LOG2_E if self.spec.softcap is None else 1 / self.spec.softcap  # q @ k over the scaled score
        self.q = self.fold(call.q) * (self.spec.scale * self.unit)
        self.k, self.v = (x.to(self.dtype).contiguous() for x in (call.k, call.v))

        # What masks and dropout take for global indices, each shaped for [rows, groups, queries, N, keys].
        row, head, query, self._key = (
            torch.arange(n, dtype=torch.int32, device=self.device) for n in (batch, heads, q_len, k_len)
        )
        self._row, self._query = row.view(-1, 1, 1, 1, 1), query.view(-1, 1, 1)
        self._head = head.view(self.groups, 1, -1, 1)
        self._ids = None
        if call.q_ids is not None and call.k_ids is not None:  # padding gets two ids that never meet
            self._ids = call.q_ids.clamp_min(-1)[:, None, :, None, None], _pad_as(call.k_ids, -2)[:, None, None, None]
        self._tables: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._zero, self._hidden = (self.q.new_full((1,), value) for value in (0, -math.inf))

    def fold(self, x: Tensor) -> Tensor:
        """[B, H, Sq, size] -> [B, G, Sq * N, size]."""
        return x.unflatten(1, (self.groups, -1)).transpose(2, 3).contiguous().flatten(2, 3).to(self.dtype)

    def unfold(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.stacked)).transpose(2, 3).contiguous().flatten(1, 2)

    def queries(self, strip: Strip) -> tuple[slice, slice, slice]:
        """The strip's index into a folded tensor."""
        return strip.rows, strip.groups, slice(strip.queries.start * self.stacked, strip.queries.stop * self.stacked)

    def block(self, q: Tensor, k: Tensor, strip: Strip, span: Span) -> Block:
        """`q` and `k` are the strip's and the span's parts of `self.q` and `self.k`."""
        scores, tanh, kept = q @ k.mT, None, None
        if self.spec.softcap is not None:
            tanh = scores.tanh_()
            scores = tanh * (self.spec.softcap * LOG2_E)
        for start, stop in _masked_parts(span):
            if (visible := self._visible(strip, slice(start, stop))) is not None:
                part = scores.unflatten(2, (-1, self.stacked))[..., start - span.start : stop - span.start]
                part.add_(torch.where(visible, self._zero, self._hidden))  # much faster than masked_fill_
        if self.spec.dropout:
            pairs = self._pairs(strip, slice(span.start, span.stop))
            kept = keeps(pairs, self.call.seed, self.spec.dropout).flatten(2, 3).to(self.dtype)
        return Block(scores, kept, tanh)

    def _visible(self, strip: Strip, keys: slice) -> Tensor | None:
        allowed = None if self.spec.mask is None else self.spec.mask._allows(self._pairs(strip, keys))
        if self._ids is None:
            return allowed
        together = self._ids[0][strip.rows, :, strip.queries] == self._ids[1][strip.rows, ..., keys]
        return together if allowed is None else together & allowed

    def _pairs(self, strip: Strip, keys: slice) -> Pairs:
        indices = self._row[strip.rows], self._head[strip.groups], self._query[strip.queries], self._key[keys]
        return Pairs(*indices, len(self._key) - len(self._query), self._on_device)

    def _on_device(self, table: np.ndarray) -> Tensor:
        """A mask's table, copied once a pass. The entry holds the table, so that its id stays its own."""
        if id(table) not in self._tables:
            self._tables[id(table)] = table, torch.as_tensor(table, device=self.device)
        return self._tables[id(table)][1]


def through_scores(d_scores: Tensor, block: Block) -> Tensor:
    """Takes the gradient of the softmax's input back to that of the scaled product, in place."""
    if block.tanh is None:
        return d_scores
    return d_scores.addcmul_(d_scores, block.tanh.mul_(block.tanh), value=-1)


def _pad_as(ids: Tensor, padding: int) -> Tensor:
    return ids.masked_fill(ids < 0, padding)


def _masked_parts(span: Span) -> list[tuple[int, int]]:
    if span.full_width < min(_LEAST_FULL, span.width):
        return [(span.start, span.stop)]
    return [
        (start, stop) for start, stop in ((span.start, span.full_start), (span.full_stop, span.stop)) if start < stop
    ]
