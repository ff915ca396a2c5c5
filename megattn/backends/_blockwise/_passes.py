"""The two passes: an online softmax over each strip's blocks, and its gradient from the same blocks recomputed."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from megattn.backends._blockwise._plan import Strip, strips
from megattn.backends._blockwise._scores import LOG2_E, Scorer, through_scores
from megattn.backends._call import Call


class Outputs(NamedTuple):
    """In float32, or float64 for float64 inputs. All but `out` are [B, H, Sq]."""

    out: Tensor
    lse: Tensor
    peak: Tensor  # the greatest score, in units of log 2
    total: Tensor  # the sum of exp2(score - peak), or 1 for a query that sees no key


def forward(call: Call) -> Outputs:
    with _without_autocast(call.q):
        scorer = Scorer(call)
        rows = scorer.q.shape[:3]
        out = scorer.q.new_zeros(*rows, call.v.shape[3])
        peak, total = scorer.q.new_full((*rows, 1), -math.inf), scorer.q.new_zeros(*rows, 1)
        for strip in strips(call):
            at = scorer.queries(strip)
            out[at], peak[at], total[at] = _forward_strip(scorer, strip)
        total = total.clamp_min(1)
        out = scorer.unfold(out.div_(total * (1 - call.spec.dropout)))
        peak, total = (scorer.unfold(x).squeeze(3) for x in (peak, total))
        return Outputs(out, peak / LOG2_E + total.log(), peak, total)


def _forward_strip(scorer: Scorer, strip: Strip) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of values before it is normalised, with its peak and total."""
    q, lowest = scorer.q[scorer.queries(strip)], torch.finfo(scorer.dtype).min
    state = None
    for span in strip.spans:
        keys = strip.rows, strip.groups, slice(span.start, span.stop)
        block = scorer.block(q, scorer.k[keys], strip, span)
        peak = block.scores.amax(3, keepdim=True)
        if state is not None:
            peak = torch.maximum(peak, state[1])
        shift = peak.clamp_min(lowest)
        weights = block.scores.sub_(shift).exp2_()
        total = weights.sum(3, keepdim=True)
        out = (weights if block.kept is None else weights.mul_(block.kept)) @ scorer.v[keys]
        if state is not None:
            decay = (state[1] - shift).exp2_()
            out, total = out.addcmul_(state[0], decay), total.addcmul_(state[2], decay)
        state = out, peak, total
    assert state is not None
    return state


def backward(call: Call, outputs: Outputs, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    with _without_autocast(call.q):
        scorer = Scorer(call)
        blind = outputs.peak == -math.inf
        # The softmax's denominator goes into the cotangents, so that no block has to be divided by it.
        mean = ((torch.linalg.vecdot(d_out, outputs.out) - d_lse) / outputs.total).masked_fill(blind, 0)
        shift, mean, total = (
            scorer.fold(x.unsqueeze(3)) for x in (outputs.peak.masked_fill(blind, 0), mean, outputs.total)
        )
        d_out = scorer.fold(d_out) / (total * (1 - call.spec.dropout))
        dq, dk, dv = (torch.zeros_like(x) for x in (scorer.q, scorer.k, scorer.v))
        for strip in strips(call):
            at = scorer.queries(strip)
            dq[at] = _backward_strip(scorer, strip, shift[at], mean[at], d_out[at], dk, dv)
        dq, dk = scorer.unfold(dq.mul_(call.spec.scale)), dk.div_(scorer.unit)
        return dq.to(call.q.dtype), dk.to(call.q.dtype), dv.to(call.q.dtype)


def _backward_strip(
    scorer: Scorer, strip: Strip, shift: Tensor, mean: Tensor, d_out: Tensor, dk: Tensor, dv: Tensor
) -> Tensor:
    """Adds to `dk` and `dv`, and returns the strip's dq."""
    q, dq = scorer.q[scorer.queries(strip)], None
    for span in strip.spans:
        keys = strip.rows, strip.groups, slice(span.start, span.stop)
        k = scorer.k[keys]
        block = scorer.block(q, k, strip, span)
        weights = block.scores.sub_(shift).exp2_()
        dv[keys].add_((weights if block.kept is None else weights * block.kept).mT @ d_out)
        d_weights = d_out @ scorer.v[keys].mT
        if block.kept is not None:
            d_weights.mul_(block.kept)
        d_scores = through_scores(d_weights.sub_(mean).mul_(weights), block)
        dk[keys].add_(d_scores.mT @ q)
        dq = d_scores @ k if dq is None else dq.add_(d_scores @ k)
    assert dq is not None
    return dq


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    """A backward pass or a compiled graph may run under the caller's autocast, which would narrow the matmuls."""
    active = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if active else contextlib.nullcontext()
