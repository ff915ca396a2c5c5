"""A learned selector: its weights, the small queries and keys that they make, and the KL loss that trains them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megattn.layers.config import AttentionConfig, choosing_groups
from megattn.layers.norms import LayerNorm, RMSNorm, normalize
from megattn.layers.rotary import Angles
from megattn.layers.selectors import scores
from megattn.parallel.layout import Layout
from megattn.parallel.layout.base import Parallelism

INDEXER_PARALLELISM: dict[str, Parallelism] = {f"indexer.linear_{name}": "whole" for name in ("q", "k", "weights")}
LAYER_NORM_EPSILON = 1e-6  # DeepSeek's


class Index(NamedTuple):
    """What a selector compares. Each member is [B, S, heads, D]."""

    query: Tensor
    key: Tensor
    weights: Tensor | None = None  # of the query's heads, with one channel


class Indexer(nn.Module):
    """Gives each token one key. `indexer` is MiniMax's form, with one query for each KV group. `shared_indexer` is
    DeepSeek's, with several weighted queries that make one choice for all groups.
    """

    def __init__(self, config: AttentionConfig, layout: Layout) -> None:
        super().__init__()
        selector, width = config.selector, config.hidden_size
        assert selector is not None and selector.head_size is not None
        self.layout, self.size, heads = layout, selector.head_size, selector.heads or choosing_groups(config)
        self.linear_q = layout.projection("whole", config.q_lora_rank or width, heads * self.size)
        self.linear_k = layout.projection("whole", width, self.size)
        self.k_norm: nn.Module
        if selector.kind == "indexer":
            form = self.size, config.layernorm_epsilon, config.layernorm_zero_centered_gamma
            self.q_norm, self.k_norm, self.linear_weights = RMSNorm(*form), RMSNorm(*form), None
        else:
            self.q_norm, self.k_norm = None, LayerNorm(self.size, LAYER_NORM_EPSILON)  # type: ignore[assignment]
            self.linear_weights = layout.projection("whole", width, heads)

    def forward(self, hidden: Tensor, query_latent: Tensor | None, angles: Angles | None) -> Index:
        """No gradient goes back to the inputs, so the indexer's loss trains nothing else."""
        hidden = hidden.detach()
        query = self.linear_q(hidden if query_latent is None else query_latent.detach())
        query = normalize(query.unflatten(2, (-1, self.size)), self.q_norm)
        key = normalize(self.linear_k(hidden), self.k_norm).unsqueeze(2)
        if angles is not None:
            query, key = (self.layout.map_heads(_rotate, x, angles.cos, angles.sin) for x in (query, key))
        return Index(query, key, None if self.linear_weights is None else self.linear_weights(hidden).unsqueeze(3))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the first channels, paired by halves. A head that is too narrow takes the first columns of the tables,
    as in transformers, and so the members of its pairs turn by different angles.
    """
    cos, sin = (torch.cat([table, table], -1)[..., : x.shape[-1]] for table in (cos, sin))
    front = x[..., : cos.shape[-1]].to(cos.dtype)
    a, b = front.chunk(2, -1)
    return torch.cat([(front * cos + torch.cat([-b, a], -1) * sin).to(x.dtype), x[..., cos.shape[-1] :]], -1)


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
