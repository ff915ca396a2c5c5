"""The functions of flash-attn 2. Tokens come before heads, and a sequence's last query sits at its last key."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megattn import masks
from megattn.masks.bands import band
from megattn.parallel import Sharding
from megattn.swap.documents import from_offsets, is_readable
from megattn.swap.redirect import answer
from megattn.swap.request import Request


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str | None = None,
    sharding: Sharding | None = None,
) -> Any:
    """Takes and returns [batch, length, heads, head size]."""
    request = _request(q, k, v, 4, dropout_p, softmax_scale, softcap, deterministic, return_attn_probs)
    request = replace(request, mask=band(*_sides(causal, window_size)), cross=q.shape[1] > k.shape[1])
    if alibi_slopes is not None:
        slopes, shift = _slopes(alibi_slopes, len(q), q.shape[2]), k.shape[1] - q.shape[1]
        request = replace(request, own_mod=lambda s, b, h, i, j: s - slopes[b, h] * (i + shift - j).abs())
        request = replace(request, cross=shift != 0)  # The mod counts from the first query.
    out, *stats = answer(request, None, {"backend": backend, "sharding": sharding})
    return _returned(out.transpose(1, 2), stats)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    backend: str | None = None,
    sharding: Sharding | None = None,
) -> Any:
    """Takes and returns [tokens, heads, head size]. Tokens past the last offset give zeros."""
    if block_table is not None:
        raise ValueError("block_table is for a paged cache, which megattn lacks: gather the pages into k and v")
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} offsets and cu_seqlens_k {len(cu_seqlens_k)}: match them"
        )
    request = _request(q, k, v, 3, dropout_p, softmax_scale, softcap, deterministic, return_attn_probs)
    q_ids, k_ids = _ids("q", cu_seqlens_q, max_seqlen_q, len(q)), _ids("k", cu_seqlens_k, max_seqlen_k, len(k))
    request, (left, right) = replace(request, ids=(q_ids[None], k_ids[None])), _sides(causal, window_size)
    sequence = q_ids.clamp(min=0).long()
    places = (
        torch.arange(len(q), dtype=torch.int32, device=q.device) + (cu_seqlens_k - cu_seqlens_q)[1:][sequence].int()
    )

    def in_window(b: Any, h: Any, i: Any, j: Any) -> Any:
        ahead = j - places[i]
        return (ahead <= (len(k) if right is None else right)) & (-ahead <= (len(k) if left is None else left))

    is_on_host = cu_seqlens_q.is_cpu and is_readable(cu_seqlens_q)
    if len(q) == len(k) and (cu_seqlens_q is cu_seqlens_k or (is_on_host and torch.equal(cu_seqlens_q, cu_seqlens_k))):
        request = replace(request, mask=band(left, right))
    else:
        request = replace(request, mask=None if left is right is None else masks.from_mod(in_window), cross=True)
    if alibi_slopes is not None:
        slopes = _slopes(alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1])[sequence]
        request = replace(request, own_mod=lambda s, b, h, i, j: s - slopes[i, h] * (places[i] - j).abs())
    out, *stats = answer(request, None, {"backend": backend, "sharding": sharding})
    return _returned(out[0].transpose(0, 1), [x[0] for x in stats])


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    """Takes [batch, length, 3, heads, head size], and then the options of `flash_attn_func`."""
    q, k, v = _parts("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """Takes q, [batch, length, 2, heads, head size], and then the options of `flash_attn_func`."""
    k, v = _parts("kv", kv, 5)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    """Takes [tokens, 3, heads, head size], its offsets, and then the options of `flash_attn_varlen_func`."""
    q, k, v = _parts("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """Takes q, [tokens, 2, heads, head size], and then the offsets and the options of `flash_attn_varlen_func`."""
    k, v = _parts("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


def _parts(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    if packed.dim() != rank or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} must have {rank} axes that end in [{len(name)}, heads, head size], got {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


def _request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rank: int,
    dropout: float,
    scale: Any,
    softcap: float,
    deterministic: bool,
    stats: bool,
) -> Request:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != rank:
            axes = "batch, length" if rank == 4 else "tokens"
            raise ValueError(f"{name} must be [{axes}, heads, head size], got {tuple(x.shape)}")
    if stats and dropout:
        raise ValueError("return_attn_probs cannot show what dropout_p dropped: set one of them to zero")
    if deterministic and q.is_cuda and not torch.are_deterministic_algorithms_enabled():  # No other device has races.
        raise ValueError("on a GPU, deterministic=True needs torch.use_deterministic_algorithms(True): call that first")
    q, k, v = ((x if rank == 4 else x[None]).transpose(1, 2) for x in (q, k, v))
    return Request(q, k, v, scale=scale, softcap=softcap if softcap > 0 else None, dropout=dropout, needs_stats=stats)


def _sides(causal: bool, window_size: tuple[int, int]) -> tuple[int | None, int | None]:
    left, right = (None if side is None or side < 0 else side for side in window_size)
    return left, 0 if causal else right


def _slopes(slopes: Tensor, rows: int, heads: int) -> Tensor:
    if slopes.shape not in ((heads,), (rows, heads)):
        raise ValueError(f"alibi_slopes must have the shape {(heads,)} or {(rows, heads)}, got {tuple(slopes.shape)}")
    return slopes.detach().expand(rows, heads)


def _ids(side: str, offsets: Tensor, longest: int, length: int) -> Tensor:
    ids = from_offsets(f"cu_seqlens_{side}", offsets, length, reads=False)
    if offsets.is_cpu and is_readable(offsets) and (found := int(offsets.diff().max())) > longest:
        raise ValueError(f"max_seqlen_{side} is {longest}, but a sequence has {found} tokens: raise it")
    return ids


def _returned(out: Tensor, stats: list[Tensor]) -> Any:
    """flash-attn gives a query that sees no key an lse of +inf, and without dropout an empty array of weights."""
    if not stats:
        return out.contiguous()
    return out.contiguous(), stats[0].masked_fill(stats[0] == -math.inf, math.inf), out.new_empty(0)
