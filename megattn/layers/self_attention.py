"""The attention layer: Megatron's projections around `attention()`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from megattn import masks, mods
from megattn.backends.saved_activations import as_kept
from megattn.common.imports import from_integrations, load_function
from megattn.core.placement import at_index, placed
from megattn.core.positions import (
    BRANCHES,
    Places,
    branches,
    document_lengths,
    segments_from_positions,
)
from megattn.core.rotation import Rotation
from megattn.core.trees import path_positions
from megattn.formulas.tracing.grid import nan_unless
from megattn.functional import layer_attention
from megattn.layers import projections
from megattn.layers.cache import Cached, KVCache
from megattn.layers.checks import check_arguments, check_inputs, checked_tree
from megattn.layers.config import AttentionConfig, choosing_groups
from megattn.layers.heads import PARALLELISM, heads_of
from megattn.layers.rope_scaling import follows_length
from megattn.layers.rotary import Angles, angles_of
from megattn.layers.selectors.indexer import INDEXER_PARALLELISM, Indexer
from megattn.layers.selectors.selecting import Selecting
from megattn.layers.sharing import Handed, SharedKV, hand_on, taken
from megattn.masks.queries import is_relative
from megattn.parallel import Sharding, split_of, without_sequence
from megattn.parallel.layout import Layout, PartitionSpec, layout_for
from megattn.parallel.reordering import is_compiling_a_ring, reordered, uncompiled
from megattn.parallel.xla_mesh import found_sharding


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
    keeps_max_logit = False  # If set, a call in training leaves each head's greatest logit, [H], in `max_logit`.
    max_logit: Tensor | None = None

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
        check_arguments(config, sharding, fsdp)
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
        make = functools.partial(cls, sharding=sharding, fsdp=fsdp, sequence_parallel=sequence_parallel)
        layer: Self = from_integrations("transformers.convert", "convert")(module, make, changes)
        return layer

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
        segment_parents: Tensor | None = None,
        cache: KVCache | None = None,
        return_indexer_loss: bool = False,
        shared_kv: SharedKV | None = None,
    ) -> Any:
        """Attends within each document. Both kinds of ids are integers [B, S] or [1, S].

        Either kind is worked out from the other if it is absent. A balanced sharding needs both kinds, or neither.

        Args:
            hidden: [B, S, hidden]. On a DeviceMesh, a DTensor gives a DTensor and a plain tensor a plain one.
            segment_ids: Only tokens with equal ids attend, and a negative id is padding. When absent, a new document
                starts wherever `position_ids` fails to rise.
            position_ids: RoPE's positions. When absent, they count from 0 within each document.
            segment_parents: Integers [B or 1, N]: the segment that each one continues, or -1. Each path from a root
                then counts as a document.
            cache: Holds the earlier tokens of each row, and takes these too, apart from padding.
            return_indexer_loss: Returns the output and a scalar to add to the training loss. Nothing else trains a
                learned selector. Without one, the scalar is 0.
            shared_kv: Gets the layer's keys and values, cached ones included. A layer with `shares_kv` reads them.
        """
        if is_compiling_a_ring(self.sharding) and cache is None:
            more = {
                "segment_parents": segment_parents,
                "return_indexer_loss": return_indexer_loss,
                "shared_kv": shared_kv,
            }
            return uncompiled(self.forward, hidden, segment_ids, position_ids, **more)
        config, layout, heads = self.config, self.layout, heads_of(self)
        check_inputs(self, hidden, segment_ids, position_ids, cache, return_indexer_loss)
        handed = taken(self, shared_kv, hidden, cache)
        segment_ids, position_ids = (ids if ids is None else layout.whole(ids) for ids in (segment_ids, position_ids))
        parents = (
            None
            if segment_parents is None
            else checked_tree(self, segment_parents, segment_ids, hidden, cache or (handed and handed.cached))
        )
        if cache is not None and hidden.shape[1]:
            return self._project_out(self._decode(cache, hidden, segment_ids, position_ids, shared_kv), hidden)
        if handed is not None and handed.cached is not None:
            return self._project_out(self._decode_shared(handed, hidden), hidden)

        x, segment_ids, position_ids = self._find_documents(hidden, segment_ids, position_ids, parents)  # [B or 1, S]
        new = heads.project(x)  # query: [B, S, H, D]; key and value: [B, S, G, D]

        angles = self._angles(segment_ids, position_ids, new.query)  # cos and sin: [B or 1, S, 1, rotated channels]
        q, k, v = map(as_kept, new[:3] if handed is None else (new.query, *handed[:2]))
        rotation = heads.rotation(q, angles) if shared_kv is None else None
        if rotation is None:  # Otherwise the kernel normalises and rotates q and k.
            q = self._apply_temperature(heads.rotate_query(q, angles), position_ids)
            if handed is None:
                q, k, v = heads.for_attention(q, heads.rotate_key(k, angles), v, cached=False)
                hand_on(shared_kv, k, v, hidden)

        selecting = None
        if config.selector is not None and x.numel():  # Each token chooses its blocks of keys.
            learned = self.indexer(x, new.query_latent, angles) if config.has_indexer else None
            selecting = Selecting(config.selector, choosing_groups(config), self.sharding, q, k, learned, segment_ids)

        out = self._attend(q, k, v, self.mask, self.score_mod, segment_ids, self.sharding, selecting, rotation, parents)
        out = self._project_out(self._gated(out, new.gate), hidden)  # from [B, S, H, Dv] to [B, S, hidden]

        if not return_indexer_loss:
            return out
        if selecting is None or not config.has_indexer:
            return out, torch.zeros((), device=hidden.device)
        return out, selecting.loss(config.scale, config.softcap)

    def _decode(
        self,
        cache: KVCache,
        x: Tensor,
        segment_ids: Tensor | None,
        position_ids: Tensor | None,
        shared: SharedKV | None,
    ) -> Tensor:
        """Returns each head's output, [B, S, H, Dv], as a whole pass over the cached tokens and these would give it."""
        config, heads = self.config, heads_of(self)
        split = None if self.sharding is None else split_of(self.sharding)
        if split is not None:
            x = reordered(x, 1, split, natural=True)
            segment_ids, position_ids = (
                ids if ids is None else reordered(ids, 1, split, natural=True) for ids in (segment_ids, position_ids)
            )
        queries = cache._tokens(x.shape[1], segment_ids, position_ids)
        if segment_ids is not None:
            x = nan_unless(cache._has_needed_keys(queries), self.layout.without_padding(x, segment_ids))
        elif position_ids is not None:
            x = self._refuse_branches(x, position_ids)
        new = heads.project(x)

        # If the frequencies follow the length, each new token changes the angles of all keys. Those are cached plain.
        rotates_late = bool(config.rotary_channels) and follows_length(config.rope_scaling)
        angles = None if rotates_late else self._angles(queries.segment_ids, queries.positions, new.query)
        learned = self.indexer(x, new.query_latent, angles) if config.has_indexer else None
        key, index_key = new.key if rotates_late else heads.rotate_key(new.key, angles), learned and learned.key
        seen, state, bound = cache._extended(key, new.value, index_key, queries, has_padding=segment_ids is not None)
        key, value, keys = seen.key.to(new.key.dtype), seen.value.to(new.key.dtype), seen.tokens  # [B, slots, G, D]
        if rotates_late and new.query.numel():
            both = (torch.cat(pair, 1) for pair in zip(queries[:2], keys[:2], strict=True))  # type: ignore[arg-type]
            of_queries, of_keys = document_lengths(*both).split([x.shape[1], key.shape[1]], 1)
            angles = angles_of(queries._replace(lengths=of_queries), config, new.query.dtype)
            key = heads.rotate_key(key, angles_of(keys._replace(lengths=of_keys), config, new.query.dtype))
        query = self._apply_temperature(heads.rotate_query(new.query, angles), queries.positions)

        mask, score_mod = self._placed(query, queries, seen, cache.max_length)
        q, k, v = heads.for_attention(query, key, value, cached=True)
        sharding, selecting = self.sharding and without_sequence(self.sharding), None
        if config.selector is not None:
            learned, groups = learned and learned._replace(key=seen.index_key), choosing_groups(config)
            selecting = Selecting(
                config.selector, groups, sharding, q, k, learned, keys.segment_ids, seen.query_indices
            )
        out = self._attend(q, k, v, mask, score_mod, (queries.segment_ids, keys.segment_ids), sharding, selecting)
        out = self._gated(heads.from_attention(out, cached=True), new.gate)
        cache._commit(state, bound)
        hand_on(shared, k, v, x, (self.mask, queries, seen, cache.max_length))
        return out if split is None else reordered(out, 1, split, natural=False)

    def _decode_shared(self, handed: Handed, x: Tensor) -> Tensor:
        """Like `_decode`, for the same tokens that the layer with the cache has just taken."""
        heads, (_, queries, seen, max_length) = heads_of(self), handed.cached
        split = None if self.sharding is None else split_of(self.sharding)
        x = x if split is None else reordered(x, 1, split, natural=True)
        new = heads.project(self.layout.without_padding(x, queries.segment_ids))
        query = heads.rotate_query(new.query, self._angles(queries.segment_ids, queries.positions, new.query))
        query, ids = self._apply_temperature(query, queries.positions), (queries.segment_ids, seen.tokens.segment_ids)
        mask, score_mod = self._placed(query, queries, seen, max_length)
        sharding = self.sharding and without_sequence(self.sharding)
        out = self._gated(self._attend(query, *handed[:2], mask, score_mod, ids, sharding, None), new.gate)
        return out if split is None else reordered(out, 1, split, natural=False)

    def _placed(self, query: Tensor, queries: Places, seen: Cached, max_length: int) -> tuple[Any, Any]:
        """Returns the mask and the score_mod as mods that read where the token in each slot stands."""
        return placed(
            self.mask,
            self.score_mod,
            query.transpose(1, 2),
            _lookup(seen.query_indices),
            at_index if seen.key_indices is None else _lookup(seen.key_indices),
            max_length,
            None if queries.ranks is None or seen.tokens.ranks is None else (queries.ranks, seen.tokens.ranks),
        )

    def _find_documents(
        self, x: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None, parents: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Derives the missing kind of ids if the layer needs it, and zeroes the hidden states of padding."""
        if segment_ids is None and position_ids is not None:
            segment_ids, x = segments_from_positions(position_ids), self._refuse_branches(x, position_ids)
        if position_ids is None and (self.config.rotary_channels or self.config.query_temperature):
            if segment_ids is not None:
                position_ids = path_positions(segment_ids, parents)
            elif self.sharding is not None and self.sharding.balanced:
                position_ids = torch.tensor(self.sharding.token_order(x.shape[1]), device=x.device)[None]
            else:
                position_ids = torch.arange(x.shape[1], device=x.device)[None]
        return x if segment_ids is None else self.layout.without_padding(x, segment_ids), segment_ids, position_ids

    def _refuse_branches(self, x: Tensor, positions: Tensor) -> Tensor:
        """Refuses positions that would overrule a mask. A device cannot raise without a wait, and gives NaN."""
        if is_relative(self.config.mask) and not self.config.mask_mod:
            return x
        is_clear = ~branches(positions).any()
        if is_clear.is_cpu and not torch.compiler.is_compiling() and not is_clear:
            raise ValueError(BRANCHES)
        return nan_unless(is_clear, x)

    def _angles(self, segment_ids: Tensor | None, positions: Tensor | None, query: Tensor) -> Angles | None:
        if positions is None or not self.config.rotary_channels or not query.numel():
            return None
        lengths = document_lengths(segment_ids, positions) if follows_length(self.config.rope_scaling) else None
        return angles_of(Places(segment_ids, positions, lengths), self.config, query.dtype)

    def _apply_temperature(self, query: Tensor, positions: Tensor | None) -> Tensor:
        config = self.config
        if positions is None or not config.query_temperature:
            return query
        offset = 1 if config.query_temperature_offset is None else config.query_temperature_offset
        steps = (positions + offset).clamp(min=0) // (config.query_temperature_interval or 8192)
        gain = 1 + config.query_temperature * steps.to(torch.promote_types(query.dtype, torch.float32)).log1p()
        return self.layout.map_heads(lambda x, by: (x * by).to(x.dtype), query, gain[:, :, None, None])

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: masks.Mask | None,
        score_mod: Any,
        segment_ids: Any,
        sharding: Sharding | None,
        selecting: Selecting | None,
        rotation: Rotation | None = None,
        parents: Tensor | None = None,
    ) -> Tensor:
        config, (q, k, v) = self.config, (rearrange(x, "b s h d -> b h s d") for x in (q, k, v))
        if self.sharding is None and q.device.type == "xla":
            sharding = found_sharding(*q.shape[:2])
        keeps_max = self.keeps_max_logit and self.training
        result = layer_attention(
            q,
            k,
            v,
            rotation,
            mask=mask if selecting is None else selecting.narrowed(mask),
            segment_ids=segment_ids,
            segment_parents=parents,
            scale=config.scale,
            softcap=config.softcap,
            sinks=self.sinks,
            stats=keeps_max,
            dropout=config.attention_dropout if self.training else 0.0,
            score_mod=score_mod,
            sharding=sharding,
            backend=config.backend,
            tiling=config.tiling,
        )
        if keeps_max:
            self.max_logit = self.layout.whole(result.max_logit.detach()).amax((0, 2))
        out = rearrange(result.out, "b h s d -> b s h d")
        return out if selecting is None else selecting.checked(out)

    def _gated(self, out: Tensor, gate: Tensor | None) -> Tensor:
        if gate is None:
            return out
        gate = self.layout.map_heads(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)).sigmoid(), gate)
        return (out * gate).to(out.dtype)

    def _project_out(self, out: Tensor, hidden: Tensor) -> Tensor:
        out = projections.from_heads(self.linear_proj, self.layout, out)
        if self.training and self.config.output_dropout:
            out = self.layout.dropout(out, self.config.output_dropout)
        return self.layout.like(hidden, out)

    def reset_parameters(self) -> None:
        """Resets the layer's own parameter, as after `to_empty`. Its submodules reset theirs."""
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.config.chunk_size:  # Stored pickles may hold another mask for the same chunks.
            self.mask = self.config.build_mask()

    def extra_repr(self) -> str:
        config = self.config
        return f"heads={config.num_attention_heads}, kv_heads={config.kv_heads}, mask={self.mask}"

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


def build_score_mod(config: AttentionConfig) -> Callable[..., Any] | None:
    """Returns the config's score_mod. If it is a Module, it becomes part of the layer, and is trained and saved with
    it.
    """
    if config.score_mod == "alibi":
        return mods.Alibi(config.num_attention_heads)
    if config.score_mod == "relative_bias":
        return mods.RelativeBias(config.num_attention_heads, *config.relative_buckets, not config.is_causal)
    return load_function("score_mod", config.score_mod) if isinstance(config.score_mod, str) else config.score_mod


def _lookup(values: Tensor) -> Any:
    return lambda b, index: values[b, index]
