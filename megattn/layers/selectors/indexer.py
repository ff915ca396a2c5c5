"""The weights of a learned selector, and the small queries and keys that they make."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from megattn.layers.config import AttentionConfig
from megattn.layers.norms import LayerNorm, RMSNorm, normalize
from megattn.layers.rotary import Angles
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
        self.layout, self.size, heads = layout, selector.head_size, selector.heads or config._choosing_groups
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
