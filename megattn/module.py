"""The attention layer: Megatron's projections around `attention()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megattn import _rotary
from megattn.config import AttentionConfig
from megattn.functional import attention

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class SparseSelfAttention(nn.Module):
    """Self-attention from [B, S, hidden] to [B, S, hidden].

    `linear_qkv`'s rows run q..q k v for each KV group, as in Megatron, so a tensor shard holds whole groups.

    Args:
        config: The layer's sizes, mask and options.
        sharding: How to split the work over a device mesh. Once the layer is on the XLA device, `linear_qkv` is
            column-parallel and `linear_proj` row-parallel over `sharding.heads`.
        fsdp: An axis of the mesh over which the weights' hidden dimension is split as well.
    """

    def __init__(self, config: AttentionConfig, sharding: Sharding | None = None, *, fsdp: str | None = None) -> None:
        super().__init__()
        _check_arguments(config, sharding, fsdp)
        self.config, self.sharding, self.fsdp = config, sharding, fsdp
        self.mask = config.build_mask()

        heads, size = config.num_attention_heads, config.head_size
        qkv_bias = config.add_qkv_bias or config.add_bias_linear
        self.linear_qkv = nn.Linear(config.hidden_size, (heads + 2 * config.kv_heads) * size, bias=qkv_bias)
        self.linear_proj = nn.Linear(heads * size, config.hidden_size, bias=config.add_bias_linear)
        self.q_layernorm = nn.RMSNorm(size, config.layernorm_epsilon) if config.qk_layernorm else None
        self.k_layernorm = nn.RMSNorm(size, config.layernorm_epsilon) if config.qk_layernorm else None
        self.sinks = nn.Parameter(torch.zeros(heads)) if config.learnable_sinks else None
        self._shard_weights()

    def forward(self, hidden: Tensor, segment_ids: Tensor | None = None, position_ids: Tensor | None = None) -> Tensor:
        """Either of the ids, integers [B, S] or [1, S], implies the other.

        Args:
            hidden: [B, S, hidden].
            segment_ids: Only tokens with equal ids attend, and a negative id is padding. When absent, a new document
                starts wherever `position_ids` fails to rise.
            position_ids: RoPE's positions. When absent, they count from 0 within each document.
        """
        config = self.config
        self._check_inputs(hidden, segment_ids, position_ids)
        if segment_ids is None and position_ids is not None:
            segment_ids = _rotary.segments_from_positions(position_ids)

        q, k, v = self._project(hidden)
        if config.rotary_channels:
            q, k = _rotary.rotate(q, k, _positions(hidden, segment_ids, position_ids), config)
        out = attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            mask=self.mask,
            segment_ids=segment_ids,
            scale=config.softmax_scale,
            softcap=config.softcap,
            sinks=self.sinks,
            dropout=config.attention_dropout if self.training else 0.0,
            sharding=self.sharding,
            backend=config.backend,
        )
        out = self.linear_proj(out.transpose(1, 2).flatten(2))
        return F.dropout(out, config.output_dropout, self.training)

    def reset_parameters(self) -> None:
        """Resets the layer's own parameter, as after `to_empty`. Its submodules reset theirs."""
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def extra_repr(self) -> str:
        config = self.config
        return f"heads={config.num_attention_heads}, kv_heads={config.kv_heads}, mask={self.mask}"

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q [B, S, H, D], and k and v [B, S, G, D]."""
        groups = self.linear_qkv(hidden).unflatten(-1, (self.config.kv_heads, -1, self.config.head_size))
        q, k, v = groups[..., :-2, :].flatten(2, 3), groups[..., -2, :], groups[..., -1, :]
        return _normalize(q, self.q_layernorm), _normalize(k, self.k_layernorm), v

    def _check_inputs(self, hidden: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None) -> None:
        if hidden.dim() != 3 or hidden.shape[2] != self.config.hidden_size:
            raise ValueError(f"hidden must be [batch, length, {self.config.hidden_size}], got {tuple(hidden.shape)}")
        batch, length = hidden.shape[:2]
        for name, ids in (("segment_ids", segment_ids), ("position_ids", position_ids)):
            if ids is None:
                continue
            if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
                raise TypeError(f"{name} must be a tensor of integers, got {getattr(ids, 'dtype', type(ids).__name__)}")
            if ids.dim() != 2 or ids.shape[0] not in (1, batch) or ids.shape[1] != length:
                raise ValueError(f"{name} must have shape {(batch, length)} or {(1, length)}, got {tuple(ids.shape)}")
            if ids.device != hidden.device:
                raise ValueError(f"{name} is on {ids.device} but hidden is on {hidden.device}: move them to one device")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `.to()` passes through here. Only XLA tensors hold a sharding, so the weights get theirs on arrival."""
        before = self.linear_qkv.weight.device
        super()._apply(fn, recurse)
        if self.linear_qkv.weight.device != before:
            self._shard_weights()
        return self

    def _shard_weights(self) -> None:
        if self.sharding is None or self.linear_qkv.weight.device.type != "xla":
            return
        heads = self.sharding.heads or None
        if not (heads or self.fsdp):
            return  # unannotated, so that a wrapper such as FSDPv2 may shard them
        from torch_xla.distributed.spmd import mark_sharding

        mark_sharding(self.linear_qkv.weight, self.sharding.mesh, (heads, self.fsdp))
        mark_sharding(self.linear_proj.weight, self.sharding.mesh, (self.fsdp, heads))
        if self.linear_qkv.bias is not None:
            mark_sharding(self.linear_qkv.bias, self.sharding.mesh, (heads,))


def _check_arguments(config: AttentionConfig, sharding: Sharding | None, fsdp: str | None) -> None:
    if not isinstance(config, AttentionConfig):
        raise TypeError(f"config must be a megattn.AttentionConfig, got {type(config).__name__}")
    if sharding is not None and config.num_attention_heads % sharding.head_shards:
        raise ValueError(
            f"the {sharding.head_shards} head shards over {sharding.heads} must divide "
            f"num_attention_heads {config.num_attention_heads}"
        )
    free_axes = [] if sharding is None else [axis for axis in sharding.mesh.axis_names if axis not in sharding.heads]
    if fsdp is not None and fsdp not in free_axes:
        raise ValueError(f"fsdp must be an axis of sharding's mesh that splits no heads, {free_axes}, got {fsdp!r}")


def _positions(hidden: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None) -> Tensor:
    if position_ids is not None:
        return position_ids
    if segment_ids is not None:
        return _rotary.positions_from_segments(segment_ids)
    return torch.arange(hidden.shape[1], device=hidden.device)[None]


def _normalize(x: Tensor, norm: nn.RMSNorm | None) -> Tensor:
    """Under autocast x is narrower than the norm's weight."""
    return x if norm is None else norm(x.to(norm.weight.dtype)).to(x.dtype)
