"""Checks the arguments of the layer's constructor and of its calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from megattn.core.selection import check_strategy
from megattn.core.tensor_checks import check_parents, check_token_ids
from megattn.layers.cache import KVCache
from megattn.layers.config import AttentionConfig
from megattn.parallel import Sharding, is_on_xla, split_of


def check_arguments(config: AttentionConfig, sharding: Sharding | None, fsdp: tuple[str, ...]) -> None:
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


def check_inputs(
    layer: Any, hidden: Tensor, segment_ids: Any, position_ids: Any, cache: KVCache | None, with_loss: bool
) -> None:
    if hidden.dim() != 3 or hidden.shape[2] != layer.config.hidden_size:
        raise ValueError(f"hidden must be [batch, length, {layer.config.hidden_size}], got {tuple(hidden.shape)}")
    if layer.sharding is not None and layer.sharding.balanced and (segment_ids is None) != (position_ids is None):
        raise ValueError(
            "with balanced=True the tokens are reordered, so neither of segment_ids and position_ids implies "
            "the other: pass both in sharding.token_order, or neither"
        )
    if cache is not None:
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must come from layer.new_cache(...), got {type(cache).__name__}")
        cache._check(layer, hidden)
        if with_loss:
            raise ValueError("return_indexer_loss needs a whole pass: leave out the cache")
    batch, length = hidden.shape[:2]
    for name, ids in (("segment_ids", segment_ids), ("position_ids", position_ids)):
        if ids is None:
            continue
        check_token_ids(name, ids, batch, length)
        if ids.device != hidden.device:
            raise ValueError(f"{name} is on {ids.device} but hidden is on {hidden.device}: move them to one device")


def checked_tree(layer: Any, parents: Any, segment_ids: Tensor | None, hidden: Tensor, cache: Any) -> Tensor:
    check_parents(parents, segment_ids, len(hidden))
    if what := layer.config.obstacle_to_trees if cache is None else "a cache, which holds one sequence in each row":
        raise ValueError(f"segment_parents does not work with {what}: repeat the prefixes instead")
    return layer.layout.whole(parents)
