"""The two passes: an online softmax over each strip's blocks, and its gradient from the same blocks recomputed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megattn.backends.blockwise.gathered import divided
from megattn.backends.blockwise.plan import LAZY_DEVICES, Span, Strip, strips
from megattn.backends.blockwise.scores import ScoreBlock, Scorer, fold, grouped, through_softcap
from megattn.core.call import Call, zeroed
from megattn.core.tensor_checks import without_autocast
from megattn.formulas.derivative import chain
from megattn.formulas.tensors import add_to_part

_NO_KEY = 0, -math.inf, 1  # the out, row_max and total of a query that sees no key


class SoftmaxState(NamedTuple):
    """What the forward pass returns, in float32, or in float64 for float64 inputs. All but `out` are [B, H, Sq]."""

    out: Tensor
    lse: Tensor  # relative to the greatest score
    row_max: Tensor  # the greatest score, in the scorer's units
    total: Tensor  # the sum of the weights, relative to the greatest, or 1 for a query that sees no key


class _Cotangents(NamedTuple):
    """A strip's cotangents, folded. They are already divided by the softmax's denominator, which spares each block that
    division.
    """

    out: Tensor
    mean: Tensor  # the weighted mean of the weights' cotangents, less the cotangent of lse


class _Sums(NamedTuple):
    k: Tensor  # times the scorer's product_scale
    v: Tensor
    captured: dict[int, Tensor]


def forward(call: Call) -> SoftmaxState:
    rows, dtype = call.q.shape[:3], torch.promote_types(call.q.dtype, torch.float32)
    out, row_max, total = (call.q.new_empty(shape, dtype=dtype) for shape in ((*rows, call.v.shape[3]), rows, rows))
    with without_autocast(out), _untracked(out):
        work = divided(call.with_zeroed_padding() if _has_padding(call) else call)
        results = [grouped(x, call.k.shape[1]) for x in (out, row_max, total)]
        if work.dense is None:
            for result, value in zip(results, _NO_KEY, strict=True):
                result.fill_(value)
        else:
            _forward_dense(Scorer(work.dense), results)
        if work.gathered is not None:
            scorer = Scorer(work.gathered)
            for strip in work.strips:
                _merge(scorer, strip, results, [strip.unfold(x) for x in _forward_strip(scorer, strip)])
    return SoftmaxState(out, total.log().masked_fill(row_max == -math.inf, -math.inf), row_max, total)


def _forward_dense(scorer: Scorer, results: list[Tensor]) -> None:
    for strip in strips(scorer.call):
        if strip.spans:
            for result, part in zip(results, _forward_strip(scorer, strip), strict=True):
                strip.of(result).copy_(strip.unfold(part))
        else:
            for result, value in zip(results, _NO_KEY, strict=True):
                strip.of(result).fill_(value)


def _merge(scorer: Scorer, strip: Strip, results: list[Tensor], new: list[Tensor]) -> None:
    """Adds the attention of some queries over further keys to their out, row_max and total."""
    old = [strip.of(x) for x in results]
    row_max = torch.maximum(old[1], new[1])
    shift = row_max.clamp_min(torch.finfo(scorer.dtype).min)
    before, added = (scorer.exp_(x[1] - shift).mul_(x[2]) for x in (old, new))
    total = before.add_(added).clamp_min_(1)
    for result, part in zip(results, (old[0].lerp_(new[0], added.div_(total)), row_max, total), strict=True):
        strip.put(result, part)


def _forward_strip(scorer: Scorer, strip: Strip) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the strip's out, row_max and total."""
    q, lowest = scorer.queries(strip), torch.finfo(scorer.dtype).min
    earlier = None
    for span in strip.spans:
        keys = scorer.keys(strip, span)
        block = scorer.block(q, scorer.k[keys], strip, span)
        row_max = block.scores.amax(2, keepdim=True)
        if earlier is not None:
            row_max = torch.maximum(row_max, earlier[1])
        shift = row_max.clamp_min(lowest)
        weights = scorer.exp_(block.scores.sub_(shift))
        total = weights.sum(2, keepdim=True)
        out = torch.bmm(weights if block.kept is None else weights.mul_(block.kept), scorer.v[keys])
        if earlier is not None:
            decay = scorer.exp_(earlier[1] - shift)
            out, total = out.addcmul_(earlier[0], decay), total.addcmul_(earlier[2], decay)
        earlier = out, row_max, total
    if q.device.type == "xla":  # There, the maximum of a row of -inf comes out finite.
        row_max = row_max.masked_fill(total == 0, -math.inf)
    total = total.clamp_min(1)
    return out.div_(total * (1 - scorer.settings.dropout) if scorer.settings.dropout else total), row_max, total


def backward(call: Call, outputs: SoftmaxState, d_out: Tensor, d_lse: Tensor) -> list[Tensor]:
    """Returns the gradients of q, k, v and the trained captured inputs."""
    if _has_padding(call):
        call, d_out = call.with_zeroed_padding(), zeroed(d_out, call.operands.q_ids)
    dq = call.q.new_empty(call.q.shape)
    dk, dv = (outputs.out.new_zeros(x.shape[0] * x.shape[1], *x.shape[2:]) for x in (call.k, call.v))
    sums = _Sums(
        dk, dv, {place: dk.new_zeros(call.operands.captured[place].shape) for place in call.settings.trained()}
    )
    sees_no_key, keep = outputs.row_max == -math.inf, 1 - call.settings.dropout
    shift, d_lse = outputs.row_max.masked_fill(sees_no_key, 0), d_lse.masked_fill(sees_no_key, 0) / outputs.total
    with without_autocast(dq), _untracked(dq):
        work = divided(call)
        out, d_out, d_lse, shift, divisor, grouped_dq = (
            grouped(x, call.k.shape[1]) for x in (outputs.out, d_out, d_lse, shift, outputs.total * keep, dq)
        )

        def cotangents(of: Callable[[Tensor], Tensor]) -> _Cotangents:
            scaled = of(d_out) / of(divisor)
            return _Cotangents(scaled, (scaled * of(out)).sum(4, keepdim=True).mul_(keep).sub_(of(d_lse)))

        def differentiated(scorer: Scorer, strip: Strip, d: Iterable[Tensor]) -> Tensor:
            part = _backward_strip(scorer, strip, fold(strip.of(shift)), _Cotangents(*map(fold, d)), sums)
            return strip.unfold(part.mul_(call.settings.scale))

        if work.dense is None:
            grouped_dq.fill_(0)
        else:
            scorer = Scorer(work.dense, backward=True)
            for strip in strips(work.dense):
                if strip.spans:
                    strip.of(grouped_dq).copy_(differentiated(scorer, strip, cotangents(strip.of)))
                else:
                    strip.of(grouped_dq).fill_(0)
        if work.gathered is not None:  # A query comes up many times, so its dq is summed in the wide dtype.
            scorer, whole, wide = Scorer(work.gathered, backward=True), cotangents(lambda x: x), grouped_dq.to(dk.dtype)
            for strip in work.strips:
                strip.put(wide, differentiated(scorer, strip, map(strip.of, whole)).add_(strip.of(wide)))
            grouped_dq.copy_(wide)
    dk, dv = dk.div_(scorer.product_scale).view(call.k.shape), dv.view(call.v.shape)
    return [dq, dk.to(dq.dtype), dv.to(dq.dtype), *sums.captured.values()]


def _backward_strip(scorer: Scorer, strip: Strip, shift: Tensor, d: _Cotangents, sums: _Sums) -> Tensor:
    """Adds to the sums, and returns the strip's `dq / scale`."""
    q, dq = scorer.queries(strip), None
    for span in strip.spans:
        keys = scorer.keys(strip, span)
        k = scorer.k[keys]
        block = scorer.block(q, k, strip, span)
        weights = scorer.exp_(block.scores.sub_(shift))
        _add_product(sums.v[keys], (weights if block.kept is None else weights * block.kept).mT, d.out)
        d_weights = scorer.product("d_weights", d.out, scorer.v[keys].mT)
        if block.kept is not None:
            d_weights.mul_(block.kept)
        d_scores = _through_mod(scorer, strip, span, block, d_weights.sub_(d.mean).mul_(weights), sums)
        d_scores = through_softcap(d_scores, block)
        _add_product(sums.k[keys], d_scores.mT, q)
        dq = torch.bmm(d_scores, k) if dq is None else _add_product(dq, d_scores, k)
    assert dq is not None
    return dq


def _through_mod(scorer: Scorer, strip: Strip, span: Span, block: ScoreBlock, d_scores: Tensor, sums: _Sums) -> Tensor:
    if block.modified is None:
        return d_scores
    call, unfolded = scorer.call, strip.unfold(d_scores)
    where = call.in_whole(scorer.unfolded_block(strip, slice(span.start, span.stop)))
    for place, slope in block.modified.by_captured.items():
        term = chain(unfolded, slope, scorer.library).flatten(1, 2)
        add_to_part(sums.captured[place], call.settings.captured[place], where, call.keys.k_len, term)
    return fold(chain(unfolded, block.modified.by_score, scorer.library))


def _has_padding(call: Call) -> bool:
    ids = call.operands.q_ids, call.operands.k_ids
    return ids[0] is not None and (call.q.device.type in LAZY_DEVICES or any((x < 0).any() for x in ids))


def _add_product(to: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """On a strided target baddbmm_ loops over the batch, which pays only while the batch is small."""
    return to.baddbmm_(a, b) if to.is_cpu and to.shape[0] <= 4 else to.add_(torch.bmm(a, b))


def _untracked(x: Tensor) -> contextlib.AbstractContextManager:
    """Saves each small operator from tracking views and versions. Results must be allocated outside this context."""
    return torch.inference_mode() if x.is_cpu else contextlib.nullcontext()
