"""A layer's work between its hidden states and its output projection, with and without a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor

from megattn import masks
from megattn.core.placement import at_index, placed
from megattn.core.positions import (
    BRANCHES,
    Places,
    branches,
    document_lengths,
    positions_from_segments,
    segments_from_positions,
)
from megattn.formulas.tracing.grid import nan_unless
from megattn.functional import attention
from megattn.layers.cache import KVCache
from megattn.layers.heads import Projected, heads_of
from megattn.layers.rope_scaling import follows_length
from megattn.layers.rotary import Angles, angles_of
from megattn.layers.selectors.selecting import Selecting
from megattn.masks.queries import is_relative
from megattn.parallel import Sharding, split_of, without_sequence
from megattn.parallel.reordering import reordered
from megattn.parallel.xla_mesh import found_sharding

if TYPE_CHECKING:
    from megattn.layers.self_attention import SparseSelfAttention


def in_one_pass(
    layer: SparseSelfAttention, hidden: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None, with_loss: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns each head's output, [B, S, H, Dv], and the indexer's loss if that is asked for and there is one."""
    config, heads, mask = layer.config, heads_of(layer), layer.mask
    if segment_ids is None and position_ids is not None:
        segment_ids, hidden = segments_from_positions(position_ids), _unless_branching(layer, hidden, position_ids)
    hidden = hidden if segment_ids is None else layer.layout.without_padding(hidden, segment_ids)
    new = heads.project(hidden)
    if position_ids is None and (config.rotary_channels or config.query_temperature):
        position_ids = _positions(layer.sharding, hidden, segment_ids)
    query, key, angles = heads.turn_query, heads.turn_key, None
    if position_ids is None:
        q, k = query(new.query, None), key(new.key, None)
    else:
        lengths = document_lengths(segment_ids, position_ids) if _needs_lengths(layer) and hidden.numel() else None
        angles = _angles(layer, Places(segment_ids, position_ids, lengths), new)
        q, k = _tempered(layer, query(new.query, angles), position_ids), key(new.key, angles)
    operands = heads.for_attention(q, k, new.value, cached=False)
    rest = layer.score_mod, segment_ids, layer.sharding
    if config.selector is None or not hidden.numel():
        return _gated(layer, _attend(layer, operands, mask, *rest), new.gate), None
    learned = layer.indexer(hidden, new.query_latent, angles) if config.has_indexer else None
    selecting = Selecting(config.selector, config._choosing_groups, layer.sharding, *operands[:2], learned, segment_ids)
    out = _gated(layer, selecting.checked(_attend(layer, operands, selecting.narrowed(mask), *rest)), new.gate)
    return out, selecting.loss(config.scale, config.softcap) if with_loss and learned is not None else None


def through_cache(
    layer: SparseSelfAttention, cache: KVCache, hidden: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None
) -> Tensor:
    """Returns what `in_one_pass` gives for these tokens when it also gets all the earlier ones."""
    heads, sharding = heads_of(layer), layer.sharding
    hidden, segment_ids, position_ids = (_natural(sharding, x) for x in (hidden, segment_ids, position_ids))
    queries = cache._tokens(hidden.shape[1], segment_ids, position_ids)
    if segment_ids is None and position_ids is not None:
        hidden = _unless_branching(layer, hidden, position_ids)
    if segment_ids is not None:
        hidden = nan_unless(cache._has_whole_chunks(queries), layer.layout.without_padding(hidden, segment_ids))
    new = heads.project(hidden)

    # If the frequencies follow the length, each new token changes the angles of all keys. So those are cached unturned.
    turns_late = _needs_lengths(layer)
    angles = None if turns_late else _angles(layer, queries, new)
    key = new.key if turns_late else heads.turn_key(new.key, angles)
    learned = layer.indexer(hidden, new.query_latent, angles) if layer.config.has_indexer else None
    index_key = None if learned is None else learned.key
    context, state, bound = cache._extended(key, new.value, index_key, queries, has_padding=segment_ids is not None)
    key, value, keys = context.key.to(new.key.dtype), context.value.to(new.key.dtype), context.tokens
    if turns_late:
        both = (torch.cat(pair, 1) for pair in zip(queries[:2], keys[:2], strict=True))  # type: ignore[arg-type]
        of_queries, of_keys = document_lengths(*both).split([hidden.shape[1], key.shape[1]], 1)
        angles = _angles(layer, queries._replace(lengths=of_queries), new)
        key = heads.turn_key(key, _angles(layer, keys._replace(lengths=of_keys), new))
    query = _tempered(layer, heads.turn_query(new.query, angles), queries.positions)

    mask, score_mod = placed(
        layer.mask,
        layer.score_mod,
        query.transpose(1, 2),
        _read(context.query_indices),
        at_index if context.key_indices is None else _read(context.key_indices),
        cache.max_length,
        None if queries.ranks is None or keys.ranks is None else (queries.ranks, keys.ranks),
    )
    operands, ids = heads.for_attention(query, key, value, cached=True), (queries.segment_ids, keys.segment_ids)
    whole_rows = sharding and without_sequence(sharding)
    if (selector := layer.config.selector) is None:
        out = _attend(layer, operands, mask, score_mod, ids, whole_rows)
    else:
        learned = None if learned is None else learned._replace(key=context.index_key)
        groups, indices = layer.config._choosing_groups, context.query_indices
        selecting = Selecting(selector, groups, whole_rows, *operands[:2], learned, keys.segment_ids, indices)
        out = selecting.checked(_attend(layer, operands, selecting.narrowed(mask), score_mod, ids, whole_rows))
    out = _gated(layer, heads.from_attention(out, cached=True), new.gate)
    cache._commit(state, bound)
    return out if sharding is None else reordered(out, 1, split_of(sharding), natural=False)


def _attend(
    layer: SparseSelfAttention,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: masks.Mask | None,
    score_mod: Any,
    segment_ids: Any,
    sharding: Sharding | None,
) -> Tensor:
    config, (q, k, v) = layer.config, (rearrange(x, "b s h d -> b h s d") for x in operands)
    if layer.sharding is None and q.device.type == "xla":
        sharding = found_sharding(*q.shape[:2])
    out = attention(
        q,
        k,
        v,
        mask=mask,
        segment_ids=segment_ids,
        scale=config.scale,
        softcap=config.softcap,
        sinks=layer.sinks,
        dropout=config.attention_dropout if layer.training else 0.0,
        score_mod=score_mod,
        sharding=sharding,
        backend=config.backend,
        tiling=config.tiling,
    )
    return rearrange(out, "b h s d -> b s h d")


def _unless_branching(layer: SparseSelfAttention, hidden: Tensor, positions: Tensor) -> Tensor:
    """Refuses positions that would overrule a mask. A device cannot raise an error without a wait, and gives NaN."""
    if is_relative(layer.config.mask) and not layer.config.mask_mod:
        return hidden
    is_clear = ~branches(positions).any()
    if is_clear.is_cpu and not torch.compiler.is_compiling() and not is_clear:
        raise ValueError(BRANCHES)
    return nan_unless(is_clear, hidden)


def _positions(sharding: Sharding | None, hidden: Tensor, segment_ids: Tensor | None) -> Tensor:
    if segment_ids is not None:
        return positions_from_segments(segment_ids)
    if sharding is not None and sharding.balanced:
        return torch.tensor(sharding.token_order(hidden.shape[1]), device=hidden.device)[None]
    return torch.arange(hidden.shape[1], device=hidden.device)[None]


def _natural(sharding: Sharding | None, x: Any) -> Any:
    """Returns x, which is [B, S, ...] or None, with its tokens in their natural order."""
    return x if sharding is None or x is None else reordered(x, 1, split_of(sharding), natural=True)


def _needs_lengths(layer: SparseSelfAttention) -> bool:
    return bool(layer.config.rotary_channels) and follows_length(layer.config.rope_scaling)


def _angles(layer: SparseSelfAttention, tokens: Places, new: Projected) -> Angles | None:
    if not layer.config.rotary_channels or not new.query.numel():
        return None
    return angles_of(tokens, layer.config, new.query.dtype)


def _tempered(layer: SparseSelfAttention, query: Tensor, positions: Tensor) -> Tensor:
    config = layer.config
    if not config.query_temperature:
        return query
    offset = 1 if config.query_temperature_offset is None else config.query_temperature_offset
    steps = (positions + offset).clamp(min=0) // (config.query_temperature_interval or 8192)
    gain = 1 + config.query_temperature * steps.to(torch.promote_types(query.dtype, torch.float32)).log1p()
    return layer.layout.map_heads(lambda x, by: (x * by).to(x.dtype), query, gain[:, :, None, None])


def _read(values: Tensor) -> Any:
    return lambda b, index: values[b, index]


def _gated(layer: SparseSelfAttention, out: Tensor, gate: Tensor | None) -> Tensor:
    if gate is None:
        return out
    gate = layer.layout.map_heads(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)).sigmoid(), gate)
    return (out * gate).to(out.dtype)
