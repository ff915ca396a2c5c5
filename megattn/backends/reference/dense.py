"""Dense attention, written to be read. It holds every score, so its memory grows with the square of the length."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from megattn.core.call import Call
from megattn.core.dropout import keeps
from megattn.core.operands import Result
from megattn.core.settings import Settings
from megattn.formulas.graph import Formula, Node
from megattn.masks.pairs import Pairs


def attend(call: Call) -> Result:
    settings = call.settings
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (call.q, call.k, call.v))
    pairs = call.pairs()

    def by_kv_head(x: Tensor) -> Tensor:
        return rearrange(x, "b (g n) q x -> b g n q x", g=k.shape[1])

    def by_query_head(x: Tensor) -> Tensor:
        return rearrange(x, "b g n q x -> b (g n) q x")

    products = by_query_head(torch.einsum("bgnqd,bgkd->bgnqk", by_kv_head(q), k))
    visible = None if settings.mask is None else settings.mask.allows(pairs)
    if call.operands.q_ids is not None and call.operands.k_ids is not None:
        q_ids, k_ids = call.operands.q_ids[:, None, :, None], call.operands.k_ids[:, None, None, :]
        together = (q_ids == k_ids) & (q_ids >= 0)
        visible = together if visible is None else visible & together
    scores = scores_of(products, settings, pairs, visible)

    max_logit = scores.detach().amax(-1, keepdim=True)
    sees_no_key = (scores == -math.inf).all(-1, keepdim=True)  # on XLA the maximum of such a row is finite
    weights = torch.exp(scores - max_logit.masked_fill(sees_no_key, 0))
    total = weights.sum(-1, keepdim=True).masked_fill(sees_no_key, 1)
    lse, max_logit = (x.masked_fill(sees_no_key, -math.inf).squeeze(-1) for x in (total.log(), max_logit))
    weights = weights / total
    if settings.dropout:
        weights = weights * keeps(pairs, call.operands.seed, settings.dropout) / (1 - settings.dropout)
    out = by_query_head(torch.einsum("bgnqk,bgkd->bgnqd", by_kv_head(weights), v))
    return Result(out.to(call.q.dtype), lse, max_logit, lse_offset=max_logit)


def scores_of(products: Tensor, settings: Settings, pairs: Pairs, visible: Tensor | None) -> Tensor:
    """Turns the products of queries and keys into what the softmax takes, with -inf for a hidden pair."""
    scores = products * settings.scale
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    if settings.score_mod is not None:
        scores = _modified(settings.score_mod, replace(pairs, score=scores), visible)
    return scores if visible is None else torch.where(visible, scores, -math.inf)


def _modified(formula: Formula, pairs: Pairs, visible: Tensor | None) -> Tensor:
    """A hidden pair sends no gradient, even where the formula's slope is not finite."""

    def read(node: Node) -> Tensor:
        x = pairs.read(node)
        return torch.where(visible, x, x.detach()) if visible is not None and x.is_floating_point() else x

    # Adding to zeros keeps the shape, and the link to q and k, of a formula that ignores the score.
    return formula(pairs.library, read) + pairs.score * 0
