"""A GPT of pre-norm blocks, with RMSNorm, a gated feed-forward layer and `SparseSelfAttention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megattn.core.tensor_checks import is_autocasting
from megattn.layers.cache import KVCache
from megattn.layers.config import AttentionConfig
from megattn.layers.norms import RMSNorm
from megattn.layers.self_attention import SparseSelfAttention, attention_weight_specs
from megattn.models.base import Model, weight_axes
from megattn.models.config import ModelConfig
from megattn.parallel import Sharding
from megattn.parallel.layout import PartitionSpec, layout_for

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),
}
BlockResult = Tensor | tuple[Tensor, Tensor]  # In training, a block with an indexer also returns that one's loss.


def hidden_of(result: BlockResult, losses: list[Tensor]) -> Tensor:
    """Returns a block's hidden states, and appends its loss if it has one."""
    if isinstance(result, Tensor):
        return result
    losses.append(result[1])
    return result[0]


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attention: SparseSelfAttention) -> None:
        super().__init__()
        self.layout, self.activation = attention.layout, _ACTIVATIONS[config.activation]
        self.attention_norm = _norm(attention.config)
        self.attention = attention
        self.post_attention_norm = _norm(attention.config) if config.post_norms else nn.Identity()
        self.ffn_norm = _norm(attention.config)
        self.gate = self.layout.projection("column", config.hidden_size, config.ffn_size)
        self.up = self.layout.projection("column", config.hidden_size, config.ffn_size)
        self.down = self.layout.projection("row", config.ffn_size, config.hidden_size)
        self.post_ffn_norm = _norm(attention.config) if config.post_norms else nn.Identity()

    def forward(
        self,
        hidden: Tensor,
        segment_ids: Tensor,
        position_ids: Tensor,
        segment_parents: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> BlockResult:
        inputs, loss = (self.attention_norm(hidden), segment_ids, position_ids), None
        if self.training and cache is None and self.attention.config.has_indexer:
            attended, loss = self.attention(*inputs, segment_parents=segment_parents, return_indexer_loss=True)
        else:
            attended = self.attention(*inputs, segment_parents=segment_parents, cache=cache)
        hidden = hidden + self.post_attention_norm(attended.to(hidden.dtype))
        normed = self.ffn_norm(hidden)
        fed = self.down(self.activation(self.gate(normed)) * self.up(normed))
        hidden = self.layout.stream(hidden + self.post_ffn_norm(fed.to(hidden.dtype)))
        return hidden if loss is None else (hidden, loss)

    def weight_specs(self) -> dict[str, PartitionSpec]:
        own = self.layout.specs(gate="column", up="column", down="row")
        return own | _prefixed("attention", attention_weight_specs(self.layout))


class GPT(Model):
    """A runtime may replace `run_block`, to recompute each block, and `run_blocks`, to scan them."""

    def __init__(
        self, config: ModelConfig, vocab_size: int, sharding: Sharding | None = None, sequence_parallel: bool = False
    ) -> None:
        super().__init__()
        fsdp = weight_axes(sharding)
        layer = functools.partial(
            SparseSelfAttention, sharding=sharding, fsdp=fsdp, sequence_parallel=sequence_parallel
        )
        self.config, self.layout = config, layout_for(sharding, fsdp, sequence_parallel)
        self.embedding = nn.Embedding(vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config, layer(settings)) for settings in config.layers())
        self.norm = _norm(config.attention)
        # A tied head is no module: two modules that share a weight come apart when they move to XLA.
        self.head = None if config.tie_embeddings else nn.Linear(config.hidden_size, vocab_size, bias=False)
        self.run_block: Callable[..., BlockResult] = nn.Module.__call__
        self.run_blocks: Callable[..., BlockResult] | None = None

    def forward(
        self,
        tokens: Tensor,
        segment_ids: Tensor,
        position_ids: Tensor,
        caches: Sequence[KVCache] | None = None,
        *,
        segment_parents: Tensor | None = None,
        return_indexer_loss: bool = False,
        finish: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Any:
        """Logits [B, S, vocabulary], from integers [B, S]. The caches, from `new_caches`, hold the earlier tokens.

        `return_indexer_loss` adds a second result: in training the sum of the indexers' losses, and otherwise None.
        `finish` takes the place of `self.logits`, so that a loss need not hold all the logits at once.
        """
        dtype = self.residual_dtype if is_autocasting(tokens) else None  # Nothing else would cast the weights to it.
        hidden = self.layout.embed(tokens, self.embedding.weight, dtype)
        losses: list[Tensor] = []
        ids = (segment_ids, position_ids) if segment_parents is None else (segment_ids, position_ids, segment_parents)
        if self.config.scale_embeddings:
            hidden = hidden * math.sqrt(self.config.hidden_size)
        if caches is not None:
            for block, cache in zip(self.blocks, caches, strict=True):
                hidden = block(hidden, *ids, cache=cache)
        elif self.run_blocks is None:
            for block in self.blocks:
                hidden = hidden_of(self.run_block(block, hidden, *ids), losses)
        else:
            hidden = hidden_of(self.run_blocks(hidden, *ids), losses)
        result = (finish or self.logits)(self.norm(hidden), self.head_weight())
        return (result, torch.stack(losses).sum() if losses else None) if return_indexer_loss else result

    def logits(self, normed: Tensor, weight: Tensor) -> Tensor:
        logits, cap = self.layout.linear("column", normed, weight), self.config.logit_softcap
        return logits if cap is None else cap * torch.tanh(logits / cap)

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        return self.embedding.num_embeddings

    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def decoder_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def matrices(self) -> dict[Tensor, float]:
        return {x: 1 for name, x in self.blocks.named_parameters() if x.dim() == 2 and ".score_mod." not in name}

    def attention_layers(self) -> list[SparseSelfAttention]:
        return [module for module in self.modules() if isinstance(module, SparseSelfAttention)]

    def new_caches(self, batch_size: int, max_length: int) -> list[KVCache]:
        return [layer.new_cache(batch_size, max_length) for layer in self.attention_layers()]

    def weight_specs(self) -> dict[str, PartitionSpec]:
        specs = self.layout.specs(embedding="column", head="column")
        for number, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            specs |= _prefixed(f"blocks.{number}", block.weight_specs())
        return specs

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        random = torch.Generator().manual_seed(seed)
        for name, shape in [(name, parameter.shape) for name, parameter in self.named_parameters()]:
            yield name, self.initial_weight(name, shape, random)

    def initial_weight(self, name: str, shape: Sequence[int], random: torch.Generator) -> Tensor:
        """As in GPT-2 and Megatron, the projections that write to the residual stream start smaller."""
        std = self.config.init_std
        if name.endswith(("linear_proj.weight", "down.weight")):
            return torch.normal(0, std / math.sqrt(2 * self.config.num_layers), shape, generator=random)
        if len(shape) == 2 and ".score_mod." not in name:
            return torch.normal(0, std, shape, generator=random)
        owner = self.get_submodule(name.rpartition(".")[0])
        is_gain = isinstance(owner, nn.RMSNorm | nn.LayerNorm) and name.endswith("weight")
        return torch.ones(shape) if is_gain and not getattr(owner, "zero_centered", False) else torch.zeros(shape)


def _norm(config: AttentionConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.layernorm_epsilon, config.layernorm_zero_centered_gamma)


def _prefixed(prefix: str, specs: dict[str, PartitionSpec]) -> dict[str, PartitionSpec]:
    return {f"{prefix}.{name}": spec for name, spec in specs.items()}
