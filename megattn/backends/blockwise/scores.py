"""One block of scores: product, softcap, score_mod, mask and dropout. Both passes compute it with this code.

The N query heads of a KV head are folded into the rows of one matmul, so a strip's part of a tensor over queries is
[rows * groups, N * queries, size]. Scores are in units of log 2, for exp2. With a score_mod they stay natural, since
converting the lowest float would overflow.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megattn.backends.blockwise.plan import LAZY_DEVICES, Span, Strip
from megattn.core.call import Call, covered
from megattn.core.dropout import keeps
from megattn.core.settings import LOG2_E, Settings
from megattn.formulas.derivative import Modified, with_derivatives
from megattn.formulas.graph import Formula
from megattn.formulas.tensors import Region
from megattn.masks.pairs import Pairs
from megattn.masks.selection import Chosen

_LEAST_FULL = 64  # fewer keys that need no mask are not worth the extra operators


class ScoreBlock(NamedTuple):
    scores: Tensor  # [rows * groups, N * queries, keys], -inf where hidden; the caller may overwrite it
    kept: Tensor | None  # 0 where dropout takes the weight, else 1
    tanh: Tensor | None  # the softcap's
    modified: Modified | None = None  # the score_mod's derivatives, unfolded, in the backward pass


class Scorer:
    """What one pass needs to score any block of a call."""

    def __init__(self, call: Call, backward: bool = False) -> None:
        self.call, self.settings, self.device = call, call.settings, call.q.device
        self.dtype = torch.promote_types(call.q.dtype, torch.float32)
        self.groups, self.backward = call.k.shape[1], backward
        self._base = score_unit(self.settings)
        # The queries are multiplied by this as well as by the scale, which saves an operator on every block.
        self.product_scale = self._base if self.settings.softcap is None else 1 / self.settings.softcap
        self.k, self.v = (x.to(self.dtype).contiguous().flatten(0, 1) for x in (call.k, call.v))
        self._q = grouped(call.q, self.groups)

        # These are the indices that masks and dropout read, each shaped for [rows, groups, N, queries, keys].
        pairs = call.pairs()
        self._row, self._head = pairs.batch.unsqueeze(4), pairs.head.view(self.groups, -1, 1, 1)
        self._query, self._key, self._offset, self.library = pairs.query, pairs.key, pairs.offset, pairs.library
        self._ids = None
        if call.operands.q_ids is not None and call.operands.k_ids is not None:  # padding gets two ids that never meet
            q_ids, k_ids = (
                call.operands.q_ids.clamp_min(-1),
                call.operands.k_ids.masked_fill(call.operands.k_ids < 0, -2),
            )
            self._ids = q_ids[:, None, None, :, None], k_ids[:, None, None, None]
        self._tables: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._buffers: dict[str, Tensor] = {}
        self._zero, self._hidden = (self.k.new_full((1,), value) for value in (0, -math.inf))

    def queries(self, strip: Strip) -> Tensor:
        """Returns the strip's queries, folded and multiplied by `scale * product_scale`."""
        return fold(strip.of(self._q).to(self.dtype) * (self.settings.scale * self.product_scale))

    def keys(self, strip: Strip, span: Span) -> tuple[slice, slice]:
        """Returns the block's index into `k` and `v`."""
        first, last = strip.rows.start * self.groups, (strip.rows.stop - 1) * self.groups
        return slice(first + strip.groups.start, last + strip.groups.stop), slice(span.start, span.stop)

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """Returns `a @ b`, which is valid until the next product of that name. Reused memory stays in the cache."""
        if self.device.type in LAZY_DEVICES:
            return torch.bmm(a, b)
        count, rows, columns = a.shape[0], a.shape[1], b.shape[2]
        if name not in self._buffers or self._buffers[name].numel() < count * rows * columns:
            self._buffers[name] = a.new_empty(2 * count * rows * columns)
        out = self._buffers[name].as_strided((count, rows, columns), (rows * columns, columns, 1))
        return torch.bmm(a, b, out=out)

    def block(self, q: Tensor, k: Tensor, strip: Strip, span: Span) -> ScoreBlock:
        scores, tanh, kept, modified = self.product("scores", q, k.mT), None, None, None
        if self.settings.softcap is not None:
            tanh = scores.tanh_()
            scores = tanh * (self.settings.softcap * self._base)
        if self.settings.score_mod is not None:
            scores, modified = self._modify(self.settings.score_mod, scores, strip, span)
        for start, stop in _masked_parts(span):
            if (visible := self._visible(strip, slice(start, stop))) is not None:
                part = strip.unfold(scores).narrow(4, start - span.start, stop - start)
                if self.settings.score_mod is None:
                    part.add_(torch.where(visible, self._zero, self._hidden))  # much faster than masked_fill_
                else:  # The score_mod may have left NaN there, which adding would keep.
                    part.masked_fill_(~visible, -math.inf)
        if self.settings.dropout:
            pairs = self._pairs(strip, slice(span.start, span.stop))
            kept = fold(keeps(pairs, self.call.operands.seed, self.settings.dropout)).to(self.dtype)
        return ScoreBlock(scores, kept, tanh, modified)

    def exp_(self, difference: Tensor) -> Tensor:
        """Turns a difference of scores into a weight, in place.

        On a CPU, exp is slow for -inf and exp2 is not, but torch_xla would run exp2 on the host.
        """
        if self.device.type == "xla":
            return difference.mul_(1 / self._base).exp_()
        return (difference if self._base == LOG2_E else difference.mul_(LOG2_E)).exp2_()

    def unfolded_block(self, strip: Strip, keys: slice) -> Region:
        """Returns the block's batch rows, query heads, queries and keys."""
        stacked = self._q.shape[2]
        return strip.rows, slice(strip.groups.start * stacked, strip.groups.stop * stacked), strip.queries, keys

    def _modify(self, formula: Formula, scores: Tensor, strip: Strip, span: Span) -> tuple[Tensor, Modified | None]:
        pairs = replace(self._pairs(strip, slice(span.start, span.stop)), score=strip.unfold(scores))
        modified = (
            with_derivatives(formula, self.settings.captured, self.library, pairs.read) if self.backward else None
        )
        changed = formula(self.library, pairs.read) if modified is None else modified.score
        # The product is a new tensor, which the caller may overwrite.
        return (changed.expand(pairs.score.shape) * 1).reshape(scores.shape), modified

    def _visible(self, strip: Strip, keys: slice) -> Tensor | None:
        allowed = None if self.settings.mask is None else self.settings.mask.allows(self._pairs(strip, keys))
        if self._ids is None:
            return allowed
        together = self._ids[0][strip.rows, :, :, strip.queries] == self._ids[1][strip.rows, ..., keys]
        return together if allowed is None else together & allowed

    def _pairs(self, strip: Strip, keys: slice) -> Pairs:
        indices = self._row[strip.rows], self._head[strip.groups], self._query[strip.queries], self._key[keys]

        def captured(place: int) -> Tensor:
            part = self.call.captured_part(place, self.unfolded_block(strip, keys))
            return part.unflatten(1, (-1, self._q.shape[2] if part.shape[1] > 1 else 1))

        def selected(chosen: Chosen) -> Tensor:
            starts = self.call.operands.selection
            starts = starts[strip.rows, strip.groups if starts.shape[1] > 1 else slice(1), None, strip.queries]
            return covered(starts[..., chosen.columns], chosen.block_size, keys.start, keys.stop - keys.start)

        return Pairs(*indices, self._offset, self._on_device, self.library, captured, None, selected)

    def _on_device(self, table: np.ndarray) -> Tensor:
        """Copies a mask's table to the device, once for each pass. The cache keeps the table alive, so that no other
        can get its id.
        """
        if id(table) not in self._tables:
            self._tables[id(table)] = table, torch.as_tensor(table, device=self.device)
        return self._tables[id(table)][1]


def score_unit(settings: Settings) -> float:
    """Returns what a natural score of 1 is in a ScoreBlock."""
    return LOG2_E if settings.score_mod is None else 1.0


def through_softcap(d_scores: Tensor, block: ScoreBlock) -> Tensor:
    """Takes the gradient of the capped score back to that of the scaled product, in place."""
    if block.tanh is None:
        return d_scores
    return d_scores.addcmul_(d_scores, block.tanh.mul_(block.tanh), value=-1)


def grouped(x: Tensor, groups: int) -> Tensor:
    """Views [B, H, Sq, size] or [B, H, Sq] as [B, G, N, Sq, size or 1], for `Strip.of`."""
    return (x if x.ndim == 4 else x.unsqueeze(3)).unflatten(1, (groups, -1))


def fold(x: Tensor) -> Tensor:
    rows, groups, stacked, queries, size = x.shape
    return x.reshape(rows * groups, stacked * queries, size)


def _masked_parts(span: Span) -> list[tuple[int, int]]:
    if span.full_width < min(_LEAST_FULL, span.width):
        return [(span.start, span.stop)]
    return [
        (start, stop) for start, stop in ((span.start, span.full_start), (span.full_stop, span.stop)) if start < stop
    ]
