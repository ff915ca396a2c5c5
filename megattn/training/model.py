"""A GPT of pre-norm blocks, with RMSNorm, SwiGLU and `SparseSelfAttention`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from megattn.config import AttentionConfig
from megattn.module import SparseSelfAttention
from megattn.training.schema import ModelConfig

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class Block(nn.Module):
    def __init__(self, config: AttentionConfig, ffn_size: int, sharding: Sharding | None) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.attention = SparseSelfAttention(config, sharding, fsdp=None if sharding is None else "fsdp")
        self.ffn_norm = nn.RMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.gate = nn.Linear(config.hidden_size, ffn_size, bias=False)
        self.up = nn.Linear(config.hidden_size, ffn_size, bias=False)
        self.down = nn.Linear(ffn_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, segment_ids: Tensor, position_ids: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), segment_ids, position_ids)
        normed = self.ffn_norm(hidden)
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, sharding: Sharding | None = None) -> None:
        super().__init__()
        ffn_size = config.ffn_hidden_size or 128 * math.ceil(8 * config.hidden_size / 3 / 128)
        self.embedding = nn.Embedding(vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(layer, ffn_size, sharding) for layer in config.layers())
        self.norm = nn.RMSNorm(config.hidden_size, config.attention.layernorm_epsilon)
        # A tied head is no module: two modules that share a weight come apart when they move to XLA.
        self.head = None if config.tie_embeddings else nn.Linear(config.hidden_size, vocab_size, bias=False)
        self._initialize(config)

    def forward(self, tokens: Tensor, segment_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Logits [B, S, vocabulary], from integers [B, S]."""
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, segment_ids, position_ids)
        return F.linear(self.norm(hidden), (self.head or self.embedding).weight)

    def _initialize(self, config: ModelConfig) -> None:
        """As in GPT-2 and Megatron, the projections that write to the residual stream start smaller."""
        for name, parameter in self.named_parameters():
            if name.endswith(("linear_proj.weight", "down.weight")):
                nn.init.normal_(parameter, std=config.init_std / math.sqrt(2 * config.num_layers))
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=config.init_std)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
