"""torch's `flex_attention`. A BlockMask stays on the device, so a new one compiles nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as stock

from megattn import masks
from megattn.parallel import Sharding
from megattn.swap import redirect
from megattn.swap.request import Request

_BITS = 31  # key blocks in one word


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
    backend: str | None = None,
    sharding: Sharding | None = None,
) -> Any:
    """A pair attends if the BlockMask lists its block and its mask_mod allows it.

    `kernel_options` tune FlexAttention's own kernels. They change no result, and have no counterpart here.
    """
    if query.dim() != 4 or key.dim() != 4 or (not enable_gqa and query.shape[1] != key.shape[1]):
        raise ValueError(
            f"query and key must be [batch, heads, length, head size], with equal heads unless enable_gqa=True, got "
            f"{tuple(query.shape)} and {tuple(key.shape)}"
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux both ask for statistics: pass one of them")
    lengths, mask, dense = (query.shape[2], key.shape[2]), None, None
    if block_mask is not None:
        if tuple(block_mask.seq_lengths) != lengths:
            raise ValueError(f"block_mask is for the lengths {block_mask.seq_lengths}, got {lengths}: make a new one")
        if redirect.needs_a_dense_mask():
            (height, width), blocks = block_mask.BLOCK_SIZE, block_mask.to_dense().bool()
            listed = blocks.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., : lengths[0], : lengths[1]]
            dense = listed & stock.create_mask(block_mask.mask_mod, len(query), query.shape[1], *lengths, query.device)
        else:
            mask = masks.from_mod(_within_blocks(block_mask))
    has_mods = mask is not None or score_mod is not None  # They count from the first query, wherever that stands.
    request = Request(
        query,
        key,
        value,
        mask,
        scale=scale,
        cross=lengths[0] > lengths[1] or (has_mods and lengths[0] != lengths[1]),
        own_mod=score_mod,
        needs_stats=return_lse or (return_aux is not None and (return_aux.lse or return_aux.max_scores)),
    )
    out, *stats = redirect.answer(request, dense, {"backend": backend, "sharding": sharding})
    if return_aux is None:
        return (out, stats[0]) if return_lse else out
    return out, stock.AuxOutput(stats[0] if return_aux.lse else None, stats[1] if return_aux.max_scores else None)


def _within_blocks(block_mask: Any) -> Callable[..., Any]:
    """Gives each query the listed key blocks as bits, which the kernels read as they do any tensor of a mod."""
    (height, width), k_len, own = block_mask.BLOCK_SIZE, block_mask.seq_lengths[1], block_mask.mask_mod
    lists = [(block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        lists.append((block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    blocks = torch.cat(
        [x.masked_fill(torch.arange(x.shape[-1], device=x.device) >= n[..., None], -1) for n, x in lists], -1
    ).long()
    blocks = blocks[(None,) * (4 - blocks.dim())]
    bits = torch.ones_like(blocks) << blocks % _BITS
    words = [torch.where(blocks // _BITS == n, bits, 0).sum(-1).int() for n in range(-(-k_len // (width * _BITS)))]
    by_row, by_head = blocks.shape[0] > 1, blocks.shape[1] > 1

    def mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        block, rows = kv_idx // width, [x[b if by_row else 0, h if by_head else 0, q_idx // height] for x in words]
        word = rows[0]
        for number in range(1, len(rows)):
            word = torch.where(block >= number * _BITS, rows[number], word)
        return own(b, h, q_idx, kv_idx) & ((word >> block % _BITS) & 1 == 1)

    return mod
