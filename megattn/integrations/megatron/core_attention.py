"""Megatron-Core's `core_attention`, with its context parallelism. Megatron is imported only once a model has it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from megattn.integrations.megatron.settings import window_of
from megattn.masks.bands import band
from megattn.parallel import Sharding
from megattn.swap.documents import Ids, from_offsets, is_readable
from megattn.swap.family import Wanted
from megattn.swap.layer import merged_overrides, set_layer
from megattn.swap.registered import ByForward, Forward, answer
from megattn.swap.request import Request, check_dense_shape, with_dense_mask

_REFUSED = ("qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "fp8_multi_head_attention")
_STRATEGIES = {None: "ring", "p2p": "ring", "all_gather": "all_gather", "a2a": "ulysses"}
_whole_masks = WeakIdKeyDictionary()  # so that only the first layer gathers a mask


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
        self.own_overrides = merged_overrides({}, overrides)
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


class Megatron(ByForward):
    def matches(self, module: nn.Module) -> bool:
        cls = type(module)
        stock = cls.__module__.startswith("megatron.core.") and cls.__name__ == "DotProductAttention"
        return stock or isinstance(module, CoreAttention)

    def forward_for(self, module: nn.Module) -> Forward:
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
        check_dense_shape("attention_bias", attention_bias, request)
    request = _masked(request, module, attention_mask, attn_mask_type or module.attn_mask_type)
    with _own_randomness(module):
        out = answer(module, request)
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
    return request if dense is None else with_dense_mask(request, dense, true_hides=True)


def _packed_ids(params: Any, query: Tensor, key: Tensor, ranks: int) -> Ids:
    if params.qkv_format != "thd" or query.dim() != 3:
        raise ValueError(
            f"packed_seq_params needs qkv_format 'thd' and a batch of 1, got {params.qkv_format!r} and queries of "
            f"shape {tuple(query.shape)}"
        )
    q_ids, k_ids = (
        _side_ids(params, name, len(x) * ranks).to(x.device)
        for name, x in (("cu_seqlens_q", query), ("cu_seqlens_kv", key))
    )
    if len(query) != len(key) or (is_readable(q_ids) and not torch.equal(q_ids, k_ids)):
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must be equal: only self-attention can be packed")
    return q_ids, k_ids


def _side_ids(params: Any, name: str, length: int) -> Tensor:
    offsets, padded = getattr(params, name), getattr(params, f"{name}_padded", None)
    if offsets is None or (padded is not None and padded.shape != offsets.shape):
        raise ValueError(f"packed_seq_params needs {name}, as long as {name}_padded if that is given, got {offsets}")
    if padded is None:
        return from_offsets(name, offsets, length)[None]
    return from_offsets(f"{name}_padded", padded, length, offsets.diff())[None]


def _own_randomness(module: Any) -> Any:
    """Tensor-parallel ranks hold different heads, so each must draw its own dropout."""
    config = module.config
    if not module.training or config.tensor_model_parallel_size == 1 or config.sequence_parallel:
        return contextlib.nullcontext()
    from megatron.core import tensor_parallel

    return tensor_parallel.get_cuda_rng_tracker().fork()


def strategy_of(cp_comm_type: str | None) -> str:
    if cp_comm_type not in _STRATEGIES:
        raise ValueError(f"cp_comm_type is {cp_comm_type!r}, but CoreAttention needs p2p, all_gather or a2a")
    return _STRATEGIES[cp_comm_type]


class ContextGroup(NamedTuple):
    """One call's ranks. `offsets` delimit the packed documents in the whole sequence, if there are any."""

    group: dist.ProcessGroup
    sharding: Sharding
    offsets: tuple[int, ...] | None

    @classmethod
    def of(cls, group: dist.ProcessGroup, strategy: str, device_type: str, offsets: Tensor | None) -> ContextGroup:
        edges = None if offsets is None else tuple(offsets.tolist())
        return cls(group, _sharding(group, strategy, device_type), edges)

    # Whatever all ranks share, such as sinks, gets its whole gradient on each, which Megatron then sums over the ranks.
    # So the gradient is divided on its way into attention, and multiplied again for the ranks' own tokens.

    def whole(self, x: Tensor) -> Tensor:
        """Takes this rank's [B, H, tokens, size], and returns the whole sequence as a DTensor."""
        there, back = _trades(self, x.shape[2], x.device)
        own = _Trade.apply(x, there, back, self.group.size())
        return DTensor.from_local(own.contiguous(), self.sharding.mesh, [Shard(2)])

    def own(self, x: Tensor) -> Tensor:
        assert isinstance(x, DTensor)
        local = x.to_local()
        there, back = _trades(self, local.shape[2], x.device)
        return _Trade.apply(local, back, there, 1 / self.group.size())  # type: ignore[no-any-return]

    def whole_mask(self, dense: Tensor, tokens: int) -> Tensor:
        """Megatron gives each rank the rows of its own queries."""
        if dense.dim() != 4 or dense.shape[2] != tokens:
            return dense
        version = None if dense.is_inference() else dense._version
        if version is None or _whole_masks.get(dense, (None,))[0] != version:
            parts = [torch.empty_like(dense, memory_format=torch.contiguous_format) for _ in range(self.group.size())]
            dist.all_gather(parts, dense.contiguous(), self.group)
            natural = torch.from_numpy(_megatrons_order(self, tokens).argsort()).to(dense.device)
            _whole_masks[dense] = version, torch.cat(parts, 2).index_select(2, natural)
        whole: Tensor = _whole_masks[dense][1]
        return whole


@functools.cache
def _sharding(group: dist.ProcessGroup, strategy: str, device_type: str) -> Sharding:
    mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=("cp",))
    return Sharding(mesh, sequence="cp", strategy=strategy, balanced=True)


def _megatrons_order(context: ContextGroup, tokens: int) -> np.ndarray:
    """Returns the positions of all ranks' tokens, one rank after the other."""
    ranks = context.group.size()
    offsets = context.offsets or (0, tokens * ranks)
    if offsets[-1] != tokens * ranks or (np.diff(offsets) % (2 * ranks)).any():
        raise ValueError(
            f"with context parallelism on {ranks} ranks of {tokens} tokens each, the sequences must add up to "
            f"{tokens * ranks} tokens and each be a multiple of {2 * ranks}, got {np.diff(offsets).tolist()}: pad them"
        )
    chunks = np.hstack([np.arange(start, stop).reshape(2 * ranks, -1) for start, stop in itertools.pairwise(offsets)])
    return np.sort(np.hstack([chunks[:ranks], chunks[::-1][:ranks]])).ravel()


class _Plan(NamedTuple):
    group: dist.ProcessGroup
    leaving: Tensor  # this rank's tokens, sorted by the rank that they go to
    given: list[int]
    taken: list[int]
    arranged: Tensor  # for each place, the token that belongs there among those that arrived

    def apply(self, x: Tensor) -> Tensor:
        leaving = rearrange(x, "b h s d -> s b h d").index_select(0, self.leaving).contiguous()
        arrived = torch.empty_like(leaving)
        dist.all_to_all_single(arrived, leaving, self.taken, self.given, self.group)
        return rearrange(arrived.index_select(0, self.arranged), "s b h d -> b h s d")


@functools.lru_cache(8)
def _trades(context: ContextGroup, tokens: int, device: torch.device) -> tuple[_Plan | None, _Plan | None]:
    """Returns the trade from Megatron's order to ours and the one back, or None where the orders agree."""
    ranks, me = context.group.size(), context.group.rank()
    sources = _megatrons_order(context, tokens).argsort()[context.sharding.token_order(tokens * ranks)]
    if (sources == np.arange(len(sources))).all():
        return None, None

    def plan(sources: np.ndarray) -> _Plan:
        goals, senders = np.flatnonzero(sources // tokens == me), sources[me * tokens : (me + 1) * tokens] // tokens
        leaving, arranged = (
            torch.from_numpy(x).to(device) for x in (sources[goals] % tokens, senders.argsort(kind="stable").argsort())
        )
        given, taken = (np.bincount(x, minlength=ranks).tolist() for x in (goals // tokens, senders))
        return _Plan(context.group, leaving, given, taken, arranged)

    return plan(sources), plan(sources.argsort())


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Plan | None, back: _Plan | None, factor: float) -> Tensor:
        ctx.back, ctx.factor = back, factor
        return x.view_as(x) if there is None else there.apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient if ctx.back is None else ctx.back.apply(gradient)) * ctx.factor, None, None, None
