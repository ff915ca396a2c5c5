"""`attention()`: checks a call, freezes its settings, and hands it to a back end."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megattn.backends import check_backend, dispatch
from megattn.core.call import Call
from megattn.core.dropout_seed import draw_seed
from megattn.core.operands import Operands, Result
from megattn.core.placement import Ids, with_offset, within_documents
from megattn.core.rotation import Rotation
from megattn.core.selection import with_selection
from megattn.core.settings import Settings, check_dropout, check_mask, check_scale, check_softcap, check_tiling
from megattn.core.tensor_checks import checked_operands, without_autocast
from megattn.core.tiling import Tiling
from megattn.core.traced_call import with_mods
from megattn.core.trees import on_paths
from megattn.masks import Mask
from megattn.masks.by_document import counts_tokens
from megattn.masks.queries import has_mods
from megattn.masks.selection import has_selection
from megattn.parallel import Sharding, split_of
from megattn.parallel.reordering import around_a_ring, reordered

ScoreMod = Callable[..., Any]
SegmentIds = Tensor | tuple[Tensor, Tensor]


class _Observers(threading.local):
    def __init__(self) -> None:
        self.current: Callable[..., None] | None = None  # It gets the function that computes a call, and its arguments.


observers = _Observers()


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
    segment_parents: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sharding: Sharding | None = None,
    backend: str = "auto",
    tiling: Tiling | None = None,
) -> Tensor:
    """Grouped-query attention. Returns [B, H, Sq, Dv], laid out like q. A query that sees no key gives zeros.

    Args:
        q: [B, H, Sq, D].
        k: [B, G, Sk, D], where G divides H. A batch size of 1 serves every row.
        v: [B, G, Sk, Dv].
        mask: Which keys each query may see. None sees everything. Built-in masks count within each document.
        segment_ids: Integers [B, S], or a pair (query ids, key ids). Only tokens with equal ids attend, and a
            negative id is padding.
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        softcap: Bounds the scaled scores by `softcap * tanh(score / softcap)`.
        sinks: [H], one more logit in each head's softmax that has no value.
        dropout: The share of attention weights to drop, drawn from torch's generator for the device.
        score_mod: FlexAttention's `score_mod(score, b, h, q_idx, kv_idx)`, applied after the softcap. Tensors that it
            captured get gradients.
        segment_parents: Integers [B or 1, N]. Segment i continues segment `segment_parents[b, i]`, or starts a document
            if that is -1. Each path from a root gives what it gives alone, so masks and mods see positions on the path.
        q_offset: The first query's position among the keys, for the mask and the score_mod. It is an integer, or a
            tensor of one integer or of one for each row. By default the last query sits at the last key.
        sharding: How to split the work over a device mesh. The result equals the unsharded one.
        backend: "auto", "pallas", "pallas_call_jax", "flex", "blockwise" or "reference". One that is named never falls
            back. "auto" takes pallas on a TPU, flex on a GPU where it can, and blockwise elsewhere or if the kernel
            fails its self-check.
        tiling: Overrides the Pallas kernel's tile sizes.
    """
    operands = checked_operands(q, k, v, segment_ids, sinks, segment_parents)
    settings = _settings(operands, mask, scale, softcap, dropout, tiling, stats=False)
    return around_a_ring(_attend, sharding)(settings, operands, score_mod, q_offset, sharding, backend).out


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
    segment_parents: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    sharding: Sharding | None = None,
    backend: str = "auto",
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `attention`, and returns (out, lse, max_logit).

    `lse` is the log of the softmax's denominator, sink included, and is differentiable. `max_logit` is the greatest
    score of a visible key, and has no gradient. Both are float32 [B, H, Sq], and -inf for a query that sees no key.
    """
    operands = checked_operands(q, k, v, segment_ids, sinks, segment_parents)
    settings = _settings(operands, mask, scale, softcap, dropout, tiling, stats=True)
    result = around_a_ring(_attend, sharding)(settings, operands, score_mod, q_offset, sharding, backend)
    return result.out, result.lse, result.max_logit


def layer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation | None,
    segment_ids: Any,
    sinks: Tensor | None,
    stats: bool,
    **options: Any,
) -> Result:
    """`attention` for the layer, which may leave RoPE and QK norm to the kernel. It gives all of its options."""
    operands = checked_operands(q, k, v, segment_ids, sinks, options["segment_parents"])
    fixed = {name: options[name] for name in ("mask", "scale", "softcap", "dropout", "tiling")}
    settings, sharding = _settings(operands, **fixed, stats=stats), options["sharding"]
    if rotation is not None:
        operands = operands._replace(angles=rotation.angles, gains=rotation.gains)
        settings = settings._replace(rotary=rotation.rotary)
    return around_a_ring(_attend, sharding)(
        settings, operands, options["score_mod"], None, sharding, options["backend"]
    )


def _settings(
    operands: Operands, mask: Any, scale: Any, softcap: Any, dropout: Any, tiling: Any, stats: bool
) -> Settings:
    shape = operands.q.shape
    return Settings(
        mask=check_mask(mask, shape, operands.k.shape),
        scale=check_scale(scale, shape[3]),
        softcap=check_softcap(softcap),
        dropout=check_dropout(dropout),
        needs_lse=stats or operands.sinks is not None,
        needs_max=stats,
        tiling=check_tiling(tiling),
    )


def _attend(
    settings: Settings, operands: Operands, score_mod: Any, q_offset: Any, sharding: Sharding | None, backend: str
) -> Result:
    q = operands.q
    check_backend(backend)
    _check_sharding(sharding, q)
    if observers.current is not None:
        observers.current(_attend, settings, operands, score_mod, q_offset, sharding, backend)
    if sharding is not None:
        settings = settings._replace(split=split_of(sharding))
    if settings.dropout:
        operands = operands._replace(seed=draw_seed(q.device))
    with without_autocast(q):
        result = dispatch.attend(backend, _for_back_ends(settings, operands, score_mod, q_offset, sharding), sharding)
    return Result(_laid_out_like(q, result.out), result.lse, result.max_logit)


def _for_back_ends(
    settings: Settings, operands: Operands, score_mod: Any, q_offset: Any, sharding: Sharding | None
) -> Call:
    """Returns the call with formulas for its mods, and with a mask that reads where the tokens stand."""
    call, parents = Call(settings, operands), operands.parents
    has_ids = operands.q_ids is not None and operands.q.numel() > 0 and operands.k.numel() > 0
    if parents is not None:
        call, parents = call.with_operands(parents=None), _whole(parents)
        if has_ids:
            return on_paths(call, score_mod, q_offset, _whole_ids(operands, sharding), parents)
    ids = _whole_ids(operands, sharding) if has_ids and counts_tokens(settings.mask) else None
    if q_offset is not None:
        mask, score_mod = with_offset(settings.mask, score_mod, operands.q, operands.k, q_offset, ids)
        call, ids = call.with_settings(mask=mask), None
    if has_selection(call.settings.mask):
        call = with_selection(call)
    if score_mod is not None or has_mods(call.settings.mask):
        call = with_mods(call, score_mod)
    return call if ids is None else within_documents(call, ids)


def _whole(x: Any) -> Any:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _whole_ids(operands: Operands, sharding: Sharding | None) -> Ids:
    def whole(ids: Any) -> Tensor:
        x: Tensor = _whole(ids)
        return x if sharding is None else reordered(x, 1, split_of(sharding), natural=True)

    k_ids = whole(operands.k_ids)
    return k_ids if operands.q_ids is operands.k_ids else whole(operands.q_ids), k_ids


def _laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    """Returns the output with its axes in the same order in memory as q's.

    XLA chooses its own layouts, and a DTensor's layout is that of its shards, so those are not matched.
    """
    if q.is_xla:  # type: ignore[attr-defined]
        return out
    if hasattr(q, "device_mesh") or q.is_contiguous():
        return out.contiguous()
    strides = torch.empty_like(q, device="meta").stride()  # those of a dense tensor in q's order
    ranks = [0] * 4
    for first, second in itertools.combinations(range(4), 2):
        ranks[second if strides[first] >= strides[second] else first] += 1  # branching also suits symbolic strides
    return out.permute([ranks.index(rank) for rank in range(4)]).contiguous().permute(ranks)


def _check_sharding(sharding: Sharding | None, q: Tensor) -> None:
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a megattn.Sharding(mesh, ...), got {type(sharding).__name__}")
    if sharding is None and hasattr(q, "device_mesh"):
        raise ValueError("q is a DTensor: say how to split the work with sharding=megattn.Sharding(q.device_mesh, ...)")
