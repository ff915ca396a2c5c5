"""torch's `scaled_dot_product_attention` and torch_xla's `flash_attention`. The first query is at the first key."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megattn import masks
from megattn.parallel import Sharding
from megattn.swap.redirect import answer
from megattn.swap.request import Request

_CAUSAL = masks.causal()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str | None = None,
    sharding: Sharding | None = None,
) -> Tensor:
    """Takes [..., heads, length, head size], whose leading sizes broadcast. A query that sees no key gives zeros."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_nested or x.dim() < 2:
            raise ValueError(f"{name} must be a plain tensor of [..., length, head size]: pack a nested one as varlen")
    mask = None
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # torch's CausalBias, which holds no values
        is_causal, attn_mask, mask = variant.name == "UPPER_LEFT", None, _CAUSAL
    if attn_mask is not None and attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean, or floats to add to the scores, got {attn_mask.dtype}")

    q, k, v, shape = query, key, value, query.shape[:-2]
    theirs = key.shape[:-2]
    is_plain = len(shape) == len(theirs) == 2 and theirs == value.shape[:-2] and theirs[0] == shape[0]
    if not is_plain or not (enable_gqa or theirs == shape):
        q, k, v, attn_mask, shape = _with_four_axes(query, key, value, attn_mask, enable_gqa)
    if attn_mask is not None and attn_mask.dim() < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
    q_len, k_len = q.shape[2], k.shape[2]
    request = Request(q, k, v, _CAUSAL if is_causal else mask, scale=scale, dropout=dropout_p, cross=q_len > k_len)
    if is_causal and q_len != k_len:
        request = _causal_from_the_first_key(request)
        attn_mask = None if attn_mask is None else attn_mask[..., : request.k.shape[2]]
    out = answer(request, attn_mask, {"backend": backend, "sharding": sharding})[0]
    return out if len(shape) == 2 else out.reshape(*shape, *out.shape[2:])


def _with_four_axes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> tuple[Any, ...]:
    """Returns the four as [batch, heads, ...], and the output's leading sizes. Three axes are a batch of one head."""
    rank = max(x.dim() for x in (q, k, v))
    if rank < 4 and not enable_gqa:
        shape = torch.broadcast_shapes(*[x.shape[:-2] for x in (q, k, v)])
        q, k, v = (x.expand(*shape, -1, -1).reshape(-1, 1, *x.shape[-2:]) for x in (q, k, v))
        return q, k, v, mask if mask is None or mask.dim() < 3 else mask[:, None], shape
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in (q, k, v))
    heads = q.shape[-3] if enable_gqa else max(x.shape[-3] for x in (q, k, v))
    if not enable_gqa and any(x.shape[-3] not in (1, heads) for x in (q, k, v)):
        raise ValueError(f"query, key and value have {[x.shape[-3] for x in (q, k, v)]} heads: pass enable_gqa=True")
    lead, groups = torch.broadcast_shapes(*[x.shape[:-3] for x in (q, k, v)]), math.lcm(k.shape[-3], v.shape[-3])
    k, v = (x if x.shape[-3] == groups else x.repeat_interleave(groups // x.shape[-3], -3) for x in (k, v))
    q, k, v = (x.expand(*lead, n, -1, -1).flatten(0, -4) for x, n in ((q, heads), (k, groups), (v, groups)))
    if mask is not None and len(lead) > 1 and mask.dim() > 3:
        mask = mask.expand(*lead, -1, -1, -1).flatten(0, -4)
    return q, k, v, mask, (*lead, heads)[-(rank - 2) :]


def _causal_from_the_first_key(request: Request) -> Request:
    q_len, k_len = request.q.shape[2], request.k.shape[2]
    if q_len > k_len:
        return replace(request, mask=masks.from_mod(_up_to_the_diagonal))
    if q_len < k_len:  # No query sees the later keys.
        ids = request.ids and (request.ids[0], request.ids[1][:, :q_len])
        bias = None if request.bias is None else request.bias[..., :q_len]
        request = replace(request, k=request.k[:, :, :q_len], v=request.v[:, :, :q_len], ids=ids, bias=bias)
    return replace(request, mask=_CAUSAL)


def _up_to_the_diagonal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return kv_idx <= q_idx


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: Any = None,
    mesh: Any = None,
    backend: str | None = None,
    sharding: Sharding | None = None,
) -> Tensor:
    """Takes [batch, heads, length, head size]. `sm_scale` multiplies `ab` too, and a negative id is like any other."""
    if q.dim() != 4:
        raise ValueError(f"q must be [batch, heads, length, head size], got {tuple(q.shape)}: join its leading axes")
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("q_segment_ids and kv_segment_ids go together: pass both, or neither")
    ids = None
    if q_segment_ids is not None and kv_segment_ids is not None:
        ids = q_segment_ids.long() + (1 << 31), kv_segment_ids.long() + (1 << 31)
    if partition_spec is not None:
        if sharding is not None or len(partition_spec) != 4 or any(axis is not None for axis in partition_spec[2:]):
            raise ValueError(
                f"partition_spec may split only rows and heads, and not beside sharding, got {partition_spec}: "
                "to split the sequence, pass only sharding=megattn.Sharding(mesh, ..., sequence=...)"
            )
        sharding = _sharding(mesh, *partition_spec[:2])
    bias = None if ab is None else ab.to(torch.promote_types(ab.dtype, torch.float32)) * sm_scale
    request = Request(q, k, v, ids=ids, scale=sm_scale, bias=bias, cross=q.shape[2] > k.shape[2])
    request = _causal_from_the_first_key(request) if causal else request
    return answer(request, None, {"backend": backend, "sharding": sharding})[0]


def _sharding(mesh: Any, rows: Any, heads: Any) -> Sharding:
    if mesh is None:
        from torch_xla.distributed.spmd import get_global_mesh

        if (mesh := get_global_mesh()) is None:
            raise ValueError("partition_spec needs a mesh: pass one, or set torch_xla's global mesh")

    def names(axes: Any) -> tuple[str, ...]:
        listed = () if axes is None else axes if isinstance(axes, tuple | list) else (axes,)
        return tuple(mesh.axis_names[axis] if isinstance(axis, int) and mesh.axis_names else axis for axis in listed)

    return Sharding(mesh, names(rows), names(heads))
