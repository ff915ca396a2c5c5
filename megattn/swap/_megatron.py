"""Megatron-Core's `core_attention`. Megatron itself is imported only where a model has already loaded it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from megattn.layers.megatron import window_of
from megattn.masks.bands import band
from megattn.swap import _adapters, _dense, _documents, _overrides
from megattn.swap._family import Wanted
from megattn.swap._layer import set_layer
from megattn.swap._megatron_context import ContextGroup, strategy_of
from megattn.swap._request import Request

_REFUSED = ("qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "fp8_multi_head_attention")


class CoreAttention(nn.Module):
    """Stands in a layer spec for Megatron's `DotProductAttention`, and takes packed sequences too.

    The arguments are those that Megatron passes. `overrides` are those of `swap_attention`: give them as the `params`
    of a `ModuleSpec`, or with `functools.partial`.
    """

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,  # these two are read from the tensors
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        **overrides: Any,
    ) -> None:
        super().__init__()
        check_config(config)
        self.config, self.layer_number, self.tp_group = config, layer_number, getattr(pg_collection, "tp", None)
        self.cp_group, self.cp_comm_type = getattr(pg_collection, "cp", None), cp_comm_type
        strategy_of(cp_comm_type)
        self.attn_mask_type, self.attention_type, self.softmax_scale = attn_mask_type, attention_type, softmax_scale
        self.attention_dropout = nn.Dropout(
            config.attention_dropout if attention_dropout is None else attention_dropout
        )
        self.own_overrides = _overrides.merged({}, overrides)
        set_layer(self, self.own_overrides)

        shards = config.tensor_model_parallel_size if self.tp_group is None else self.tp_group.size()
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        sinks = torch.zeros(config.num_attention_heads // shards, dtype=config.params_dtype, device=device)
        if config.softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(config.init_method(sinks) if config.perform_initialization else sinks)
        else:
            self.register_buffer("softmax_offset", None if config.softmax_type == "vanilla" else sinks, False)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return forward(self, *args, **kwargs)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """For Megatron's distributed checkpoints: the sinks are split over the tensor-parallel ranks."""
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)


class Megatron(_adapters.ByForward):
    def matches(self, module: nn.Module) -> bool:
        cls = type(module)
        stock = cls.__module__.startswith("megatron.core.") and cls.__name__ == "DotProductAttention"
        return stock or isinstance(module, CoreAttention)

    def forward_for(self, module: nn.Module) -> _adapters.Forward:
        return forward

    def check(self, label: str, module: Any) -> None:
        super().check(label, module)
        check_config(module.config)

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        """A CoreAttention has no other attention to go back to, and keeps the overrides that it was built with."""
        super().apply(model, {module: x for module, x in wanted.items() if not isinstance(module, CoreAttention)})
        for module, overrides in wanted.items():
            if isinstance(module, CoreAttention):
                set_layer(module, {**module.own_overrides, **(overrides or {})})


def check_config(config: Any) -> None:
    if config.softmax_type not in ("vanilla", "off-by-one", "learnable"):
        raise ValueError(f"softmax_type must be vanilla, off-by-one or learnable, got {config.softmax_type!r}")
    for name in _REFUSED:
        if getattr(config, name, False):
            raise ValueError(f"megattn's core attention does not support {name}: turn it off")


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: Any = None,
) -> Tensor:
    """Takes [s, b, H, D] and returns [s, b, H * Dv]. When packed, it takes [t, H, D] and returns [t, H * Dv]."""
    packed = packed_seq_params is not None
    group = _context_group(module, packed_seq_params)
    ids = _packed_ids(packed_seq_params, query, key, 1 if group is None else group.size()) if packed else None
    q, k, v = (rearrange(x[:, None] if packed else x, "s b h d -> b h s d") for x in (query, key, value))
    context = None if group is None else _context(module, group, q, k, attention_bias, packed_seq_params)
    if context is not None:
        attention_mask = None if attention_mask is None else context.whole_mask(attention_mask, q.shape[2])
        q, k, v = map(context.whole, (q, k, v))
    request = Request(q, k, v, ids=ids, scale=_scale(module), dropout=module.attention_dropout.p, bias=attention_bias)
    sinks = None if module.softmax_offset is None else module.softmax_offset.to(q.device)
    request = replace(
        request,
        sinks=sinks,
        cross=module.attention_type == "cross",
        sharding=None if context is None else context.sharding,
    )
    if attention_bias is not None:
        _dense.check_shape("attention_bias", attention_bias, request)
    request = _masked(request, module, attention_mask, attn_mask_type or module.attn_mask_type)
    with _own_randomness(module):
        out = _adapters.answer(module, request)
    out = rearrange(out if context is None else context.own(out), "b h s d -> s b (h d)").contiguous()
    return out[:, 0] if packed else out


def _context_group(module: Any, params: Any) -> Any:
    """Returns the ranks that share this call's sequence, or None. A packed batch may name its own."""
    if (size := getattr(params, "local_cp_size", None)) is not None:
        if size > 1 and (params.cp_group is None or params.cp_group.size() != size):
            raise ValueError(f"packed_seq_params.local_cp_size is {size}: set its cp_group to a group of that size")
        return params.cp_group if size > 1 else None
    if (size := module.config.context_parallel_size) == 1:
        return None
    from megatron.core import parallel_state

    group = getattr(module, "cp_group", None) or parallel_state.get_context_parallel_group()
    if group.size() != size:
        raise ValueError(f"context_parallel_size is {size}, but its group has {group.size()} ranks: make them agree")
    return group


def _context(module: Any, group: Any, q: Tensor, k: Tensor, bias: Tensor | None, params: Any) -> ContextGroup:
    if bias is not None:
        raise ValueError("context parallelism takes no attention_bias: express it as a score_mod override")
    if module.attention_type != "cross" and q.shape[2] != k.shape[2]:
        raise ValueError(
            f"context parallelism takes no cached keys, got {q.shape[2]} queries and {k.shape[2]} keys: "
            "generate with a context_parallel_size of 1"
        )
    offsets = None if params is None else getattr(params, "cu_seqlens_q_padded", None)
    if params is not None and offsets is None:
        offsets = params.cu_seqlens_q
    return ContextGroup.of(group, strategy_of(getattr(module, "cp_comm_type", None)), q.device.type, offsets)


def _scale(module: Any) -> float | None:
    """With apply_query_key_layer_scaling, Megatron's class divides by the layer number and multiplies back later."""
    factor = getattr(getattr(module, "scale_mask_softmax", None), "scale", None)
    return module.softmax_scale * factor if factor else module.softmax_scale  # type: ignore[no-any-return]


def _masked(request: Request, module: Any, dense: Tensor | None, kind: Any) -> Request:
    """As in Megatron, a mask that has a row for each query replaces the causal one, even in a causal layer."""
    left, right = window_of(module.config, module.layer_number) or (-1, -1)
    causal = "causal" in kind.name
    if causal and right > 0:
        raise ValueError(f"window_size {[left, right]} looks ahead, which a causal layer cannot: use [{left}, 0]")
    if causal and (dense is None or dense.shape[-2] == 1):
        right = 0
    request = replace(request, mask=band(left, right))
    return request if dense is None else _dense.with_dense_mask(request, dense, true_hides=True)


def _packed_ids(params: Any, query: Tensor, key: Tensor, ranks: int) -> _documents.Ids:
    if params.qkv_format != "thd" or query.dim() != 3:
        raise ValueError(
            f"packed_seq_params needs qkv_format 'thd' and a batch of 1, got {params.qkv_format!r} and queries of "
            f"shape {tuple(query.shape)}"
        )
    q_ids, k_ids = (
        _side_ids(params, name, len(x) * ranks).to(x.device)
        for name, x in (("cu_seqlens_q", query), ("cu_seqlens_kv", key))
    )
    if len(query) != len(key) or (_documents.readable(q_ids) and not torch.equal(q_ids, k_ids)):
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must be equal: only self-attention can be packed")
    return q_ids, k_ids


def _side_ids(params: Any, name: str, length: int) -> Tensor:
    offsets, padded = getattr(params, name), getattr(params, f"{name}_padded", None)
    if offsets is None or (padded is not None and padded.shape != offsets.shape):
        raise ValueError(f"packed_seq_params needs {name}, as long as {name}_padded if that is given, got {offsets}")
    if padded is None:
        return _documents.from_offsets(name, offsets, length)[None]
    return _documents.from_offsets(f"{name}_padded", padded, length, offsets.diff())[None]


def _own_randomness(module: Any) -> Any:
    """Tensor-parallel ranks hold different heads, so each must draw its own dropout."""
    config = module.config
    if not module.training or config.tensor_model_parallel_size == 1 or config.sequence_parallel:
        return contextlib.nullcontext()
    from megatron.core import tensor_parallel

    return tensor_parallel.get_cuda_rng_tracker().fork()
