"""Rotary position embeddings, with the kinds of scaling that stretch a model's context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from megattn.backends.registry import PALLAS_BACKENDS
from megattn.core.positions import Places
from megattn.core.settings import Rotary
from megattn.core.tiling import Tiling
from megattn.hardware.chips import CHIPS, LANES
from megattn.layers.config import AttentionConfig
from megattn.layers.projections import einsum
from megattn.layers.rope_scaling import magnitude

_LARGEST_TILE = 2048 * 128  # queries times heads times channels
_VMEM_PER_CHANNEL = 64  # bytes for each channel of a key. The backward pass takes 34, and the rest is for the queries.


class Angles(NamedTuple):
    """By how much RoPE turns each token. The tensors broadcast to [B, S, 1, pairs of channels]."""

    positions: Tensor
    frequencies: Tensor
    gain: float  # The cosines and sines include it.
    cos: Tensor
    sin: Tensor


def angles_of(tokens: Places, config: AttentionConfig, dtype: torch.dtype) -> Angles:
    """Returns the angles for heads of this dtype.

    The frequencies are computed on each call. If they were a buffer of the layer, `layer.bfloat16()` would round them.
    """
    dtype, channels = torch.promote_types(dtype, torch.float32), config.rotary_channels
    steps = torch.arange(0, channels, 2, device=tokens.positions.device).to(dtype)
    if config.rope_scaling is None:
        frequencies = config.rotary_base ** (steps / -channels)
    else:
        lengths = None if tokens.lengths is None else tokens.lengths.to(dtype)[:, :, None, None]
        frequencies = _scaled_frequencies(config.rope_scaling, config.rotary_base, steps, lengths)
        if config.rope_scaling["rope_type"] == "proportional":
            frequencies = torch.where(steps < 2 * (config.rotary_percent * channels // 2), frequencies, 0)
    positions, gain = tokens.positions.to(dtype)[:, :, None, None], magnitude(config.rope_scaling)
    angles = positions * frequencies
    tables = (angles.cos(), angles.sin()) if gain == 1 else (angles.cos() * gain, angles.sin() * gain)
    return Angles(positions, frequencies, gain, *tables)


def kernel_rotary(config: AttentionConfig, length: int, dtype: torch.dtype, chip_name: str | None) -> Rotary | None:
    """Returns the setting with which the Pallas kernel takes over a layer's RoPE and QK norm, or None if it cannot.

    It holds all of a row's keys, rotated, beside the originals. So it must be sure that they fit VMEM.
    """
    has_norm, tiling = config.qk_layernorm or config.qk_l2_norm, config.tiling or Tiling()
    if (
        chip_name not in CHIPS
        or CHIPS[chip_name].cores > 1
        or dtype != torch.bfloat16
        or config.backend not in ("auto", *PALLAS_BACKENDS)
        or config.multi_latent_attention
        or (has_norm and (config.qk_norm_after_rope or config.qk_norm_across_heads))
        or any([config.selector, config.query_temperature, config.score_mod, config.mask_mod, config.mask])
        or any(x.query * x.heads * config.head_size > _LARGEST_TILE for x in (tiling.forward, tiling.backward) if x)
        or not config.rotary_channels
        or config.rotary_channels % 16
        or config.head_size % 16
        or not statically_known_true(length > LANES)  # Fewer queries may be folded.
        or not statically_known_true(length * config.head_size * _VMEM_PER_CHANNEL <= CHIPS[chip_name].vmem)
    ):
        return None
    return Rotary(config.rotary_interleaved, config.layernorm_epsilon if has_norm else None)


def rotate_in_one_pass(x: Tensor, angles: Angles, interleaved: bool, start: int = 0) -> Tensor:
    """Equals `rotation.rotate`, but never cuts or joins the channels of x, for which a TPU would copy x several times.

    A matmul with a signed permutation fetches each channel's partner. On a TPU it is exact only for bfloat16.
    """
    size, pairs = x.shape[-1], angles.frequencies.shape[-1]

    def by_channel(first: Tensor, second: Tensor) -> Tensor:
        joined = torch.stack([first, second], -1 if interleaved else -2).flatten(-2)
        return F.pad(joined, (start, size - start - 2 * pairs))

    ones, channels = angles.positions.new_ones(pairs), torch.arange(size, device=x.device).float()
    sign = by_channel(-ones, ones)
    partners = torch.where(channels[:, None] == channels - sign * (1 if interleaved else pairs), sign, 0).to(x.dtype)
    turns = (angles.positions * by_channel(angles.frequencies, angles.frequencies)).transpose(1, 2)
    cos, sin = turns.cos(), turns.sin()
    if angles.gain != 1:
        cos, sin = torch.where(sign == 0, cos, cos * angles.gain), sin * angles.gain
    return _Turn.apply(x.transpose(1, 2), cos, sin, partners).transpose(1, 2)  # type: ignore[no-any-return]


class _Turn(torch.autograd.Function):
    """The gradient turns back by the same angles. Autograd's own rule would round it twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, partners: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin, partners)
        return (x.float() * cos + einsum("bhsd,de->bhse", x, partners).float() * sin).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, partners = ctx.saved_tensors
        return _Turn.apply(gradient, cos, -sin, partners), None, None, None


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
    if kind in ("linear", "proportional"):
        return plain / factor  # type: ignore[no-any-return]
    # A pair that turns often within the original length stays as it is, and one that turns rarely is slowed in full.
    if kind == "llama3":
        turns, few, many = plain * (original / math.tau), scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = ((many - turns) / (many - few)).clamp(0, 1) if few < many else (turns < few).to(turns.dtype)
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
