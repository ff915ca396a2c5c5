"""`attention()`: checks a call, freezes its settings, and hands it to a back end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.backends import check_backend, dispatch
from megattn.core import settings as _spec
from megattn.core.call import Call, Result
from megattn.core.tiling import Tiling
from megattn.formulas.tracing.binding import Binding
from megattn.masks import Mask
from megattn.parallel import Sharding

ScoreMod = Callable[..., Any]
SegmentIds = Tensor | tuple[Tensor, Tensor]
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    segment_ids: SegmentIds | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    score_mod: ScoreMod | None = None,
    *,
    sharding: Sharding | None = None,
    backend: str = "auto",
    tiling: Tiling | None = None,
) -> Tensor:
    """Grouped-query attention. Returns [B, H, Sq, Dv], laid out like q. A query that sees no key gives zeros.

    Args:
        q: [B, H, Sq, D].
        k: [B, G, Sk, D], where G divides H. A batch size of 1 serves every row.
        v: [B, G, Sk, Dv].
        mask: Which keys each query may see. None sees everything.
        segment_ids: Integers [B, S], or a pair (query ids, key ids). Only tokens with equal ids attend, and a
            negative id is padding.
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        softcap: Bounds the scaled scores by `softcap * tanh(score / softcap)`.
        sinks: [H], one more logit in each head's softmax that has no value.
        dropout: The share of attention weights to drop, drawn from torch's generator for the device.
        score_mod: FlexAttention's `score_mod(score, b, h, q_idx, kv_idx)`, applied after the softcap. Tensors that it
            captured get gradients.
        sharding: How to split the work over a device mesh. The result equals the unsharded one.
        backend: "auto", "pallas", "pallas_call_jax", "flex", "blockwise" or "reference". One that is named never falls
            back. "auto" takes pallas on a TPU, flex on a GPU where it can, and blockwise elsewhere.
        tiling: Overrides the Pallas kernel's tile sizes.
    """
    settings = _Settings(mask, scale, softcap, dropout, score_mod, tiling, stats=False)
    return _attend(q, k, v, segment_ids, sinks, settings, sharding, backend).out


def attention_with_stats(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    segment_ids: SegmentIds | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    score_mod: ScoreMod | None = None,
    *,
    sharding: Sharding | None = None,
    backend: str = "auto",
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `attention`, and returns (out, lse, max_logit).

    `lse` is the log of the softmax's denominator, sink included, and is differentiable. `max_logit` is the greatest
    score of a visible key, and has no gradient. Both are float32 [B, H, Sq], and -inf for a query that sees no key.
    """
    settings = _Settings(mask, scale, softcap, dropout, score_mod, tiling, stats=True)
    out, lse, max_logit = _attend(q, k, v, segment_ids, sinks, settings, sharding, backend)
    assert lse is not None and max_logit is not None
    return out, lse, max_logit


class _Settings(NamedTuple):
    """A call's static arguments, before they are checked."""

    mask: Any
    scale: Any
    softcap: Any
    dropout: Any
    score_mod: Any
    tiling: Any
    stats: bool


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segment_ids: SegmentIds | None,
    sinks: Tensor | None,
    settings: _Settings,
    sharding: Sharding | None,
    backend: str,
) -> Result:
    q, k, v = _checked_inputs(q, k, v)
    spec = _spec.Settings(
        _spec.check_mask(settings.mask, q.shape, k.shape),
        _spec.check_scale(settings.scale, q.shape[3]),
        _spec.check_softcap(settings.softcap),
        _spec.check_dropout(settings.dropout),
        needs_lse=settings.stats or sinks is not None,
        needs_max=settings.stats,
        tiling=_spec.check_tiling(settings.tiling),
    )
    q_ids, k_ids = (None, None) if segment_ids is None else _checked_ids(segment_ids, q, k)
    _check_sinks(sinks, q)
    check_backend(backend)
    _check_sharding(sharding, q)
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device) if spec.dropout else None

    with torch.autocast(q.device.type, enabled=False) if _autocasting(q) else contextlib.nullcontext():
        call = Call(q, k, v, spec, q_ids, k_ids, seed, sharding, sinks)
        if settings.score_mod is not None or (spec.mask is not None and spec.mask._has_mods()):
            call = _with_mods(call, settings.score_mod)
        result = dispatch.attend(backend, call)
    return Result(_laid_out_like(q, result.out), result.lse, result.max_logit)


@torch.compiler.disable
def _with_mods(call: Call, score_mod: Any) -> Call:
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function (score, b, h, q_idx, kv_idx), got {type(score_mod).__name__}")
    q = call.q
    if not (q.numel() and call.k.numel()):
        return call
    binding = Binding((*q.shape[:3], call.k.shape[2]), q.device, torch.promote_types(q.dtype, torch.float32))
    spec = call.settings.traced(binding, score_mod)
    return replace(call, v=binding.checks.nan_if_failed(call.v), settings=spec, captured=tuple(binding.tensors))


def _laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    """XLA chooses its own layouts, and a DTensor's is that of its shards."""
    if q.device.type == "xla":
        return out
    if hasattr(q, "device_mesh") or q.is_contiguous():
        return out.contiguous()
    strides = torch.empty_like(q, device="meta").stride()  # those of a dense tensor in q's order
    ranks = [sum([strides[m] > strides[n] or (m < n and strides[m] == strides[n]) for m in range(4)]) for n in range(4)]
    return out.permute([ranks.index(rank) for rank in range(4)]).contiguous().permute(ranks)


def _autocasting(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}; JAX arrays go to megattn.pallas")
        if x.dtype not in _FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {x.dtype}")
        _check_device(name, x, q)
    _spec.check_shapes(q.shape, k.shape, v.shape)
    if _autocasting(q):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}: cast them, or use torch.autocast"
        )
    return q, _expand_batch(k, q), _expand_batch(v, q)


def _checked_ids(segment_ids: SegmentIds, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    pair = _spec.split_segment_ids(segment_ids, q.shape, k.shape)
    for ids in pair:
        if not isinstance(ids, Tensor) or ids.dtype not in _INTEGERS:
            raise TypeError(
                f"segment_ids must be torch integers, got {type(ids).__name__} of {ids.dtype}; "
                "turn a padding mask into ids with torch.where(keep, 0, -1)"
            )
        _check_device("segment_ids", ids, q)
    dtype = torch.int64 if any(ids.dtype in (torch.int64, torch.uint32) for ids in pair) else torch.int32
    q_ids, k_ids = (_expand_batch(ids if ids.dtype == dtype else ids.to(dtype), q) for ids in pair)
    return q_ids, k_ids


def _check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is None:
        return
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError(f"sinks must be a floating-point tensor with one logit per query head, got {sinks!r}")
    if sinks.shape != (q.shape[1],):
        raise ValueError(f"sinks must have shape ({q.shape[1]},), one logit per query head, got {tuple(sinks.shape)}")
    _check_device("sinks", sinks, q)


def _check_sharding(sharding: Sharding | None, q: Tensor) -> None:
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a megattn.Sharding(mesh, ...), got {type(sharding).__name__}")
    if sharding is None and hasattr(q, "device_mesh"):
        raise ValueError("q is a DTensor: say how to split the work with sharding=megattn.Sharding(q.device_mesh, ...)")


def _check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but q is on {q.device}: move them to one device")


def _expand_batch(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[0] == q.shape[0] else x.expand(q.shape[0], *x.shape[1:])
