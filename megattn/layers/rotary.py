"""Rotary position embeddings, with the kinds of scaling that stretch a model's context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megattn.layers.config import AttentionConfig
from megattn.layers.positions import Places
from megattn.layers.rope_scaling import magnitude


def cos_and_sin(tokens: Places, config: AttentionConfig, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns two tables of [B or 1, S, 1, pairs of channels], for heads of this dtype.

    The frequencies are computed on each call. If they were a buffer of the layer, `layer.bfloat16()` would round them.
    """
    dtype, channels = torch.promote_types(dtype, torch.float32), config.rotary_channels
    steps = torch.arange(0, channels, 2, device=tokens.positions.device).to(dtype)
    if config.rope_scaling is None:
        frequencies = config.rotary_base ** (steps / -channels)
    else:
        lengths = None if tokens.lengths is None else tokens.lengths.to(dtype)[:, :, None, None]
        frequencies = _scaled_frequencies(config.rope_scaling, config.rotary_base, steps, lengths)
    angles, gain = tokens.positions.to(dtype)[:, :, None, None] * frequencies, magnitude(config.rope_scaling)
    return (angles.cos(), angles.sin()) if gain == 1 else (angles.cos() * gain, angles.sin() * gain)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, start: int = 0) -> Tensor:
    """Turns the channels of x, which is [B, S, heads, D], that begin at `start`."""
    stop, pair_axis = start + 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = x[..., start:stop].to(cos.dtype).unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2).to(x.dtype)
    parts = [part for part in (x[..., :start], turned, x[..., stop:]) if part.shape[-1]]
    return torch.cat(parts, -1) if len(parts) > 1 else turned


def _scaled_frequencies(scaling: Mapping[str, Any], base: float, steps: Tensor, lengths: Any) -> Tensor:
    """A frequency's last bit turns position 100,000 by 0.01 radians. So the fast ones are rounded as they were when
    the published models were trained: the reciprocal comes after the power.
    """
    kind, channels = scaling["rope_type"], 2 * len(steps)
    factor, original = scaling.get("factor", 1.0), scaling.get("original_max_position_embeddings", 0)
    if kind == "dynamic":
        growth = factor * lengths.clamp(min=original) / original - (factor - 1)
        return 1 / (base * growth ** (channels / (channels - 2))) ** (steps / channels)  # type: ignore[no-any-return]
    periods: Tensor = base ** (steps / channels)
    if kind == "longrope":
        short, long = (steps.new_tensor(scaling[key]) for key in ("short_factor", "long_factor"))
        return 1 / (torch.where(lengths > original, long, short) * periods)
    plain = 1 / periods
    if kind == "linear":
        return plain / factor  # type: ignore[no-any-return]
    # A pair that turns often within the original length stays as it is, and one that turns rarely is slowed in full.
    if kind == "llama3":
        turns, few, many = plain * (original / math.tau), scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = ((many - turns) / (many - few)).clamp(0, 1)
    else:
        first, last = _yarn_ramp(scaling, base, channels)
        slowed = ((steps / 2 - first) / (last - first or 0.001)).clamp(0, 1)
    return plain * (1 - slowed) + plain / factor * slowed  # type: ignore[no-any-return]


def _yarn_ramp(scaling: Mapping[str, Any], base: float, channels: int) -> tuple[float, float]:
    """Returns the pairs at which the slowing begins, and at which it is complete."""
    first, last = (
        channels / 2 * math.log(scaling["original_max_position_embeddings"] / (math.tau * turns)) / math.log(base)
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, channels - 1)
