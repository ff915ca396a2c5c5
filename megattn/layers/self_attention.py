"""The attention layer: Megatron's projections around `attention()`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from megattn import mods
from megattn.common.imports import load_function
from megattn.core.selection import check_strategy
from megattn.core.tensor_checks import check_token_ids
from megattn.layers import direct
from megattn.layers.cache import KVCache
from megattn.layers.config import AttentionConfig
from megattn.layers.heads import PARALLELISM, heads_of
from megattn.layers.passes import in_one_pass, through_cache
from megattn.layers.selectors.indexer import INDEXER_PARALLELISM, Indexer
from megattn.parallel import Sharding, is_on_xla, split_of
from megattn.parallel.layout import Layout, PartitionSpec, layout_for
from megattn.parallel.uncompiled import around_a_ring


class SparseSelfAttention(nn.Module):
    """Self-attention from [B, S, hidden] to [B, S, hidden].

    The parameters have the names and the layout of Megatron's.

    Args:
        config: The layer's sizes, mask and options.
        sharding: How to split the work over a device mesh. Once the layer is on the XLA device, `linear_qkv` is
            column-parallel and `linear_proj` row-parallel over `sharding.heads`. On a DeviceMesh they are so at once,
            as DTensors.
        fsdp: The axis or axes of a torch_xla mesh over which the weights' hidden dimension is split as well.
        sequence_parallel: Leaves the output's tokens split over `sharding.heads` too, as Megatron's option does.
    """

    linear_proj: nn.Linear
    indexer: Indexer  # only with a learned selector

    def __init__(
        self,
        config: AttentionConfig,
        sharding: Sharding | None = None,
        *,
        fsdp: str | Sequence[str] | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        fsdp = (fsdp,) if isinstance(fsdp, str) else tuple(fsdp or ())
        _check_arguments(config, sharding, fsdp)
        self.config, self.sharding, self.mask = config, sharding, config.build_mask()
        self.layout = layout_for(sharding, fsdp, sequence_parallel)

        heads_of(self).build()
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads)) if config.learnable_sinks else None
        self.score_mod = build_score_mod(config)
        if config.has_indexer:
            self.indexer = Indexer(config, self.layout)
        self.layout.shard(self, attention_weight_specs(self.layout))

    @classmethod
    def from_transformers(
        cls,
        module: nn.Module,
        sharding: Sharding | None = None,
        *,
        fsdp: str | Sequence[str] | None = None,
        sequence_parallel: bool = False,
        **changes: Any,
    ) -> Self:
        """Returns a layer with the settings of a Hugging Face attention module, and with a copy of its weights.

        The layer is first run beside the module. If they differ, this raises a ValueError that names the cause.

        Args:
            module: One layer's self-attention, such as `model.model.layers[0].self_attn`. It is left unchanged.
            sharding, fsdp, sequence_parallel: As for the constructor.
            **changes: Fields of AttentionConfig to change after the comparison, such as `backend`.
        """
        from megattn.layers.hf import convert  # it loads transformers

        make = functools.partial(cls, sharding=sharding, fsdp=fsdp, sequence_parallel=sequence_parallel)
        return convert(module, make, changes)

    def new_cache(self, batch_size: int, max_length: int, dtype: torch.dtype | None = None) -> KVCache:
        """Returns an empty cache for this layer, on its device, for rows of up to `max_length` tokens.

        The default dtype is autocast's if that is on, and otherwise the weights'.
        """
        return KVCache(self, batch_size, max_length, dtype)

    def forward(
        self,
        hidden: Tensor,
        segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        cache: KVCache | None = None,
        return_indexer_loss: bool = False,
    ) -> Any:
        """Attends within each document. Both kinds of ids are integers [B, S] or [1, S].

        Either kind is worked out from the other if it is absent. A balanced sharding needs both kinds, or neither.

        Args:
            hidden: [B, S, hidden]. On a DeviceMesh, a DTensor gives a DTensor and a plain tensor a plain one.
            segment_ids: Only tokens with equal ids attend, and a negative id is padding. When absent, a new document
                starts wherever `position_ids` fails to rise.
            position_ids: RoPE's positions. When absent, they count from 0 within each document.
            cache: Holds the earlier tokens of each row, and takes these too, apart from padding.
            return_indexer_loss: Returns the output and a scalar to add to the training loss. Nothing else trains a
                learned selector. Without one, the scalar is 0.
        """
        config, layout = self.config, self.layout
        self._check_inputs(hidden, segment_ids, position_ids, cache)
        segment_ids, position_ids = (ids if ids is None else layout.whole(ids) for ids in (segment_ids, position_ids))
        if cache is not None and return_indexer_loss:
            raise ValueError("return_indexer_loss needs a whole pass: leave out the cache")
        if cache is not None and hidden.shape[1]:
            out, loss = through_cache(self, cache, hidden, segment_ids, position_ids), None
        else:
            run = around_a_ring(in_one_pass, self.sharding)
            out, loss = run(self, hidden, segment_ids, position_ids, return_indexer_loss)
        out = direct.from_heads(self.linear_proj, layout, out)
        if self.training and config.output_dropout:
            out = layout.dropout(out, config.output_dropout)
        if not return_indexer_loss:
            return layout.like(hidden, out)
        return layout.like(hidden, out), torch.zeros((), device=hidden.device) if loss is None else loss

    def reset_parameters(self) -> None:
        """Resets the layer's own parameter, as after `to_empty`. Its submodules reset theirs."""
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.config.chunk_size:  # Older pickles hold another mask for the same chunks.
            self.mask = self.config.build_mask()

    def extra_repr(self) -> str:
        config = self.config
        return f"heads={config.num_attention_heads}, kv_heads={config.kv_heads}, mask={self.mask}"

    def _check_inputs(
        self, hidden: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None, cache: KVCache | None
    ) -> None:
        if hidden.dim() != 3 or hidden.shape[2] != self.config.hidden_size:
            raise ValueError(f"hidden must be [batch, length, {self.config.hidden_size}], got {tuple(hidden.shape)}")
        if self.sharding is not None and self.sharding.balanced and (segment_ids is None) != (position_ids is None):
            raise ValueError(
                "with balanced=True the tokens are reordered, so neither of segment_ids and position_ids implies "
                "the other: pass both in sharding.token_order, or neither"
            )
        if cache is not None:
            if not isinstance(cache, KVCache):
                raise TypeError(f"cache must come from layer.new_cache(...), got {type(cache).__name__}")
            cache._check(self, hidden)
        batch, length = hidden.shape[:2]
        for name, ids in (("segment_ids", segment_ids), ("position_ids", position_ids)):
            if ids is None:
                continue
            check_token_ids(name, ids, batch, length)
            if ids.device != hidden.device:
                raise ValueError(f"{name} is on {ids.device} but hidden is on {hidden.device}: move them to one device")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `.to()` passes through here. Only XLA tensors hold a sharding, so the weights get theirs on arrival."""
        before = next(self.parameters()).device
        super()._apply(fn, recurse)
        if next(self.parameters()).device != before:
            self.layout.shard(self, attention_weight_specs(self.layout))
        return self


def attention_weight_specs(layout: Layout) -> dict[str, PartitionSpec]:
    """Returns how the parameters of a SparseSelfAttention are split over the mesh."""
    return layout.specs(**PARALLELISM, **INDEXER_PARALLELISM)


def _check_arguments(config: AttentionConfig, sharding: Sharding | None, fsdp: tuple[str, ...]) -> None:
    if not isinstance(config, AttentionConfig):
        raise TypeError(f"config must be a megattn.AttentionConfig, got {type(config).__name__}")
    if sharding is not None and config.num_attention_heads % sharding.head_shards:
        raise ValueError(
            f"the {sharding.head_shards} head shards over {sharding.heads} must divide "
            f"num_attention_heads {config.num_attention_heads}"
        )
    if config.selector is not None and sharding is not None:
        check_strategy(split_of(sharding))
    if fsdp and sharding is not None and not is_on_xla(sharding):
        raise ValueError(f"fsdp {fsdp} is for a torch_xla mesh: on a DeviceMesh, wrap the layer in torch's fully_shard")
    free_axes = [] if sharding is None else [axis for axis in sharding.axis_names if axis not in sharding.heads]
    for axis in fsdp:
        if axis not in free_axes:
            raise ValueError(f"fsdp must be an axis of sharding's mesh that splits no heads, {free_axes}, got {axis!r}")


def build_score_mod(config: AttentionConfig) -> Callable[..., Any] | None:
    """Returns the config's score_mod. If it is a Module, it becomes part of the layer, and is trained and saved with
    it.
    """
    if config.score_mod == "alibi":
        return mods.Alibi(config.num_attention_heads)
    if config.score_mod == "relative_bias":
        return mods.RelativeBias(config.num_attention_heads, *config.relative_buckets, not config.is_causal)
    return load_function("score_mod", config.score_mod) if isinstance(config.score_mod, str) else config.score_mod
