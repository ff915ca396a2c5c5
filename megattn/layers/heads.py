"""The two ways in which a layer makes its heads: from one fused projection, or from a low-rank latent.

The weights are submodules of the layer itself, so that they have Megatron's names. These classes hold no state.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megattn.core.rotation import Rotation, rotate
from megattn.hardware import devices
from megattn.layers import projections
from megattn.layers.norms import RMSNorm, normalize
from megattn.layers.rotary import Angles, kernel_rotary, rotate_in_one_pass
from megattn.parallel import is_on_xla, split_of
from megattn.parallel.layout.base import Parallelism


class Projected(NamedTuple):
    """A call's tokens before RoPE, each as [B, S, heads, D]. `key` and `value` are all that a cache needs.

    A layer with `shares_kv` has neither.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None
    query_latent: Tensor | None = None  # [B, S, q_lora_rank]


class Heads(ABC):
    def __init__(self, layer: Any) -> None:
        self.layer: Any = layer
        self.config, self.layout = layer.config, layer.layout
        self._head_shards = 1 if layer.sharding is None else layer.sharding.head_shards

    @abstractmethod
    def build(self) -> None:
        """Gives the layer all its projections and norms."""

    @abstractmethod
    def cached_shapes(self) -> list[tuple[int, int]]:
        """Returns the heads and the channels of `Projected.key`, and of `Projected.value`."""

    @abstractmethod
    def project(self, hidden: Tensor) -> Projected: ...

    @abstractmethod
    def rotate_query(self, query: Tensor, angles: Angles | None) -> Tensor: ...

    @abstractmethod
    def rotate_key(self, key: Tensor, angles: Angles | None) -> Tensor: ...

    def rotation(self, query: Tensor, angles: Angles | None) -> Rotation | None:
        """Returns what the kernel needs to do the work of those two itself, or None if it cannot."""
        return None

    def for_attention(self, query: Tensor, key: Tensor, value: Tensor, cached: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v."""
        return query, key, value

    def from_attention(self, out: Tensor, cached: bool) -> Tensor:
        """Returns each head's output, [B, S, H, Dv]."""
        return out

    def _add_projection(self, name: str, inputs: int, outputs: int, bias: bool = False) -> None:
        self.layer.add_module(name, self.layout.projection(PARALLELISM[name], inputs, outputs, bias))

    def _add_output(self) -> None:
        config = self.config
        width = config.num_attention_heads * config.value_size
        self._add_projection("linear_proj", width, config.hidden_size, config.add_bias_linear)

    def _norm(self, size: int) -> nn.Module | None:
        config = self.config
        if config.qk_l2_norm:
            return nn.RMSNorm(size, config.layernorm_epsilon, elementwise_affine=False)
        if config.qk_layernorm:
            return RMSNorm(size, config.layernorm_epsilon, config.layernorm_zero_centered_gamma)
        return None

    def _rotate(self, x: Tensor, angles: Angles | None, interleaved: bool, start: int = 0) -> Tensor:
        if angles is None:
            return x
        if x.device.type == "xla" and x.dtype == torch.bfloat16:
            return rotate_in_one_pass(x, angles, interleaved, start)
        turn = functools.partial(rotate, interleaved=interleaved, start=start)
        return self.layout.map_heads(turn, x, angles.cos, angles.sin)


class GroupedHeads(Heads):
    """`linear_qkv`'s rows hold one KV group after another, so a tensor shard holds whole groups. As in Megatron, a
    group's rows are its queries, their gates if there are any, its key and its value. It may lack the last one or two.
    """

    def build(self) -> None:
        config, bias = self.config, self.config.add_qkv_bias or self.config.add_bias_linear
        self._add_projection("linear_qkv", config.hidden_size, config.qkv_size, bias)
        self._add_output()
        for name, heads in (("q_layernorm", config.num_attention_heads), ("k_layernorm", config.kv_heads)):
            size, is_used = (
                config.head_size * (heads if config.qk_norm_across_heads else 1),
                name[0] == "q" or not config.shares_kv,
            )
            setattr(self.layer, name, self._norm(size) if is_used else None)

    def cached_shapes(self) -> list[tuple[int, int]]:
        return [(self.config.kv_heads, self.config.head_size)] * 2

    def project(self, hidden: Tensor) -> Projected:
        config, size = self.config, self.config.num_attention_heads // self.config.kv_heads
        of_queries = 1 + config.attention_output_gate
        if projections.suits(self.layer.linear_qkv, hidden) and config.kv_heads % self._head_shards == 0:
            counts = [size] * of_queries + [1] * config.kv_projections
            parts = projections.to_heads(self.layer.linear_qkv, self.layout, hidden, config.kv_heads, counts)
        else:
            qkv = self.layout.whole_groups(self.layer.linear_qkv(hidden), config.kv_heads)
            groups = qkv.unflatten(-1, (config.kv_heads, -1, config.head_size))
            parts = [groups[..., n * size : (n + 1) * size, :].flatten(2, 3) for n in range(of_queries)]
            parts += [groups[..., n, :] for n in range(-config.kv_projections, 0)]
        own: Any = parts[of_queries:] or [None]
        value = self.layout.map_heads(self._normed_value, own[-1]) if config.v_l2_norm else own[-1]
        return Projected(parts[0], own[0], value, *parts[1:of_queries])

    def _normed_value(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.rms_norm(wide, x.shape[-1:], eps=self.config.layernorm_epsilon).to(x.dtype)

    def rotate_query(self, query: Tensor, angles: Angles | None) -> Tensor:
        return self._norm_and_rotate(query, angles, self.layer.q_layernorm)

    def rotate_key(self, key: Tensor, angles: Angles | None) -> Tensor:
        return self._norm_and_rotate(key, angles, self.layer.k_layernorm)

    def rotation(self, query: Tensor, angles: Angles | None) -> Rotation | None:
        layer, config, sharding = self.layer, self.config, self.layer.sharding
        if angles is None or (chip := devices.tpu_chip(query.device.type)) is None:
            return None
        if sharding is not None and (not is_on_xla(sharding) or split_of(sharding).shards(sharding.sequence) > 1):
            return None
        rotary, norms = kernel_rotary(config, query.shape[1], query.dtype, chip), (layer.q_layernorm, layer.k_layernorm)
        if rotary is None or not all(_is_as_built(norm, rotary.epsilon) for norm in norms):
            return None
        table = torch.stack([angles.cos, angles.sin], -1 if rotary.interleaved else -2).flatten(2).mT
        gains = None if rotary.epsilon is None else torch.stack([_gain(norm, query) for norm in norms])
        return Rotation(rotary, table.expand(len(query), -1, -1), gains)

    def _norm_and_rotate(self, x: Tensor, angles: Angles | None, norm: nn.Module | None) -> Tensor:
        if self.config.qk_norm_after_rope:
            return self._normalize(self._rotate(x, angles, self.config.rotary_interleaved), norm)
        return self._rotate(self._normalize(x, norm), angles, self.config.rotary_interleaved)

    def _normalize(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        if not self.config.qk_norm_across_heads:
            return normalize(x, norm)
        joined = self.layout.whole_groups(x.flatten(2), 1)
        return normalize(joined, norm).unflatten(2, x.shape[2:])  # type: ignore[no-any-return]


def _is_as_built(norm: Any, epsilon: float | None) -> bool:
    """Says whether the kernel computes what calling this module would."""
    if norm is None or epsilon is None:
        return norm is None and epsilon is None
    return projections.is_plain(norm, (RMSNorm, nn.RMSNorm)) and bool(norm.eps == epsilon)


def _gain(norm: Any, query: Tensor) -> Tensor:
    if norm.weight is None:
        return query.new_ones(query.shape[-1], dtype=torch.float32)
    weight: Tensor = norm.weight.float()
    return 1 + weight if getattr(norm, "zero_centered", False) else weight


class LatentHeads(Heads):
    """Multi-head latent attention (DeepSeek-AI, 2024). `Projected.value` is the latent that each head's key and value
    grow from, and `Projected.key` is the one RoPE key that all heads share. RoPE pairs adjacent channels.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.rank, self.plain = self.config._latent("kv_lora_rank"), self.config._latent("qk_head_dim")

    def build(self) -> None:
        config, heads, rank = self.config, self.config.num_attention_heads, self.config.q_lora_rank
        if rank is None:
            self._add_projection("linear_q_proj", config.hidden_size, heads * config.head_size)
        else:
            self._add_projection("linear_q_down_proj", config.hidden_size, rank, config.add_qkv_bias)
            self.layer.q_layernorm = self._norm(rank)
            self._add_projection("linear_q_up_proj", rank, heads * config.head_size)
        width = self.rank + config.head_size - self.plain
        self._add_projection("linear_kv_down_proj", config.hidden_size, width, config.add_qkv_bias)
        self.layer.kv_layernorm = self._norm(self.rank)
        self._add_projection("linear_kv_up_proj", self.rank, heads * (self.plain + config.value_size))
        self._add_output()

    def cached_shapes(self) -> list[tuple[int, int]]:
        return [(1, self.config.head_size - self.plain), (1, self.rank)]

    def project(self, hidden: Tensor) -> Projected:
        layer, low = self.layer, None
        if self.config.q_lora_rank is None:
            query = layer.linear_q_proj(hidden)
        else:
            low = normalize(layer.linear_q_down_proj(hidden), layer.q_layernorm)
            query = layer.linear_q_up_proj(low)
        latent, key = layer.linear_kv_down_proj(hidden).split([self.rank, self.config.head_size - self.plain], -1)
        latent = normalize(latent, layer.kv_layernorm)
        return Projected(self._by_head(query), key.unsqueeze(2), latent.unsqueeze(2), query_latent=low)

    def rotate_query(self, query: Tensor, angles: Angles | None) -> Tensor:
        return self._rotate(query, angles, True, self.plain)

    def rotate_key(self, key: Tensor, angles: Angles | None) -> Tensor:
        return self._rotate(key, angles, True)

    def for_attention(self, query: Tensor, key: Tensor, value: Tensor, cached: bool) -> tuple[Tensor, Tensor, Tensor]:
        if cached and self._absorbs(query):
            plain = torch.einsum("bshd,hdr->bshr", query[..., : self.plain], self._up()[:, : self.plain])
            return torch.cat([plain, query[..., self.plain :]], -1), torch.cat([value, key], -1), value

        def keys(grown: Tensor, shared: Tensor) -> Tensor:
            return torch.cat([grown[..., : self.plain], shared.expand(-1, -1, grown.shape[2], -1)], -1)

        grown = self._by_head(self.layer.linear_kv_up_proj(value.squeeze(2)))
        values = self.layout.map_heads(lambda x: x[..., self.plain :], grown)
        return query, self.layout.map_heads(keys, grown, key), values

    def from_attention(self, out: Tensor, cached: bool) -> Tensor:
        if cached and self._absorbs(out):
            return torch.einsum("bshr,hdr->bshd", out, self._up()[:, self.plain :])
        return out

    def _absorbs(self, x: Tensor) -> bool:
        """Says whether to multiply the few queries by the up-projection, and attend to the latent itself.

        That saves growing the whole cache into heads, but makes each score dearer. It reads the weight directly, so it
        is not for a module that an adapter or a hook has changed.
        """
        up, per_head = self.layer.linear_kv_up_proj, self.plain + self.config.value_size
        is_cheaper = x.shape[1] * (2 * self.rank - per_head) < self.rank * per_head
        return projections.is_plain(up) and is_cheaper and not hasattr(x, "device_mesh")

    def _up(self) -> Tensor:
        return self.layer.linear_kv_up_proj.weight.unflatten(0, (self.config.num_attention_heads, -1))  # type: ignore[no-any-return]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.num_attention_heads, -1))  # type: ignore[no-any-return]


PARALLELISM: dict[str, Parallelism] = {
    "linear_qkv": "column",
    "linear_q_proj": "column",
    "linear_q_down_proj": "whole",
    "linear_q_up_proj": "column",
    "linear_kv_down_proj": "whole",
    "linear_kv_up_proj": "column",
    "linear_proj": "row",
}


def heads_of(layer: Any) -> Heads:
    return LatentHeads(layer) if layer.config.multi_latent_attention else GroupedHeads(layer)


def fuse_rows(pieces: Sequence[Tensor], groups: int) -> Tensor:
    """Joins the rows of q, any gate, k and v in `linear_qkv`'s order, which is one KV group after another."""
    return torch.cat([x.unflatten(0, (groups, -1)) for x in pieces], 1).flatten(0, 1)


def split_rows(fused: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """Undoes `fuse_rows`. Each piece has so many `rows` in a group."""
    return [x.flatten(0, 1) for x in fused.unflatten(0, (-1, sum(rows))).split(list(rows), 1)]
