"""Rotary position embeddings, and the positions they use. Shapes are static, and nothing is read to the host."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.layers.config import AttentionConfig
from megattn.masks.base import MAX_LENGTH


def rotate(q: Tensor, k: Tensor, positions: Tensor, config: AttentionConfig) -> tuple[Tensor, Tensor]:
    """Rotates q and k, each [B, S, heads, D], by `positions` [B, S].

    The frequencies are computed on each call. If they were a buffer of the layer, `layer.bfloat16()` would round them.
    """
    channels, dtype = config.rotary_channels, torch.promote_types(q.dtype, torch.float32)
    frequencies = config.rotary_base ** (torch.arange(0, channels, 2, device=q.device).to(dtype) / -channels)
    angles = positions.to(dtype)[:, :, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    pair_axis = -1 if config.rotary_interleaved else -2

    def turn(x: Tensor) -> Tensor:
        pairs = x[..., :channels].to(dtype).unflatten(-1, (-1, 2) if config.rotary_interleaved else (2, -1))
        a, b = pairs.unbind(pair_axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2).to(x.dtype)
        return turned if channels == x.shape[-1] else torch.cat([turned, x[..., channels:]], -1)

    return turn(q), turn(k)


def segments_from_positions(positions: Tensor) -> Tensor:
    """Starts a new document wherever the position fails to rise."""
    restarts = (positions <= positions.roll(1, 1)).to(torch.int32)  # A slice would make torch.export refuse length 2.
    return restarts.cumsum(1, dtype=torch.int32) - restarts[:, :1]


def positions_from_segments(segment_ids: Tensor) -> Tensor:
    """For each token, how many earlier ones have its id. So a document in several pieces keeps counting.

    This sorts each document's tokens together, counts along the runs, and puts the counts back.
    """
    length = segment_ids.shape[1]
    index = torch.arange(length, device=segment_ids.device)
    ids, order = segment_ids.sort(dim=1, stable=True)
    if segment_ids.device.type not in ("xla", "tpu"):  # Nothing here depends on the length, which may be symbolic.
        return torch.empty_like(order).scatter(1, order, index - torch.searchsorted(ids.contiguous(), ids.contiguous()))
    # torch_xla lowers gather, scatter and cummax to S x S work, so none of them is used.
    run_start = _running_max(torch.where(ids != ids.roll(1, 1), index, 0))
    span = MAX_LENGTH
    return (order * span + (index - run_start)).sort(dim=1).values & (span - 1)


def _running_max(x: Tensor) -> Tensor:
    """Returns `x.cummax(1)` for x >= 0, in log2(S) steps."""
    shift = 1
    while shift < x.shape[1]:
        x = torch.maximum(x, F.pad(x[:, :-shift], (shift, 0)))
        shift *= 2
    return x
