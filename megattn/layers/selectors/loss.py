"""The loss that trains an indexer: the KL divergence of its scores from attention's own weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from megattn.layers.selectors import scores
from megattn.layers.selectors.indexer import Index


def summed_divergence(
    own: Index, q: Tensor, k: Tensor, index: Tensor, first: Tensor, stride: int, scale: float, softcap: float | None
) -> Tensor:
    """Estimates the sum over all of this share's tokens and groups, from every `stride`-th token.

    A token's distributions cover every earlier key of its document, so the indexer learns about blocks that it missed.
    """
    length = q.shape[2]
    sample = slice(max(min(stride, length), 1) - 1, None, stride)
    query, q, index, first = (x[:, :, sample] for x in (own.query, q.detach(), index, first))
    weights = None if own.weights is None else scores.widened(own.weights[:, :, sample])
    with torch.autocast(q.device.type, enabled=False):
        visible = scores.is_visible(range(k.shape[1]), index, first)
        guess = scores.token_scores(scores.widened(query), weights, scores.widened(own.key))
        guess = torch.where(visible, torch.where(visible, guess, -math.inf).log_softmax(-1), 0)
        keys, runs = scores.widened(k.detach()), scores.chunks(q, q.shape[3] * k.shape[1]) or [slice(0)]
        parts = [_attention(q[:, :, run], keys, visible[:, :, run], guess.shape[3], scale, softcap) for run in runs]
        wanted = torch.cat(parts, 2)
        divergence = wanted * (wanted.clamp(min=torch.finfo(wanted.dtype).tiny).log() - guess)
        return divergence.sum() * (length / max(q.shape[2], 1))


def _attention(q: Tensor, k: Tensor, visible: Tensor, groups: int, scale: float, softcap: float | None) -> Tensor:
    """Returns the weights of attention with no selection and no sinks, averaged over each group's heads."""
    by_kv_head = scores.widened(q).unflatten(3, (k.shape[2], -1)) * scale
    logits = torch.einsum("bpsgnd,bkgd->bpsgnk", by_kv_head, k).flatten(3, 4)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return torch.where(visible, logits, -math.inf).softmax(-1).unflatten(3, (groups, -1)).mean(4)
