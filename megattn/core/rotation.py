"""What `Settings.rotary` means, in plain torch. The self-check holds the kernel to this, and falls back on it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from megattn.core.call import Call, zeroed
from megattn.core.settings import Rotary


class Rotation(NamedTuple):
    """The fields of a call that go together. `Operands` describes the tensors."""

    rotary: Rotary
    angles: Tensor
    gains: Tensor | None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, start: int = 0) -> Tensor:
    """Turns the channels of x, its last axis, that begin at `start`."""
    stop, pair_axis = start + 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = _pairs(x[..., start:stop].to(cos.dtype), interleaved)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2).to(x.dtype)
    parts = [part for part in (x[..., :start], turned, x[..., stop:]) if part.shape[-1]]
    return torch.cat(parts, -1) if len(parts) > 1 else turned


def prepared(x: Tensor, rotary: Rotary, angles: Tensor, gain: Tensor | None) -> Tensor:
    """Normalises and rotates x, [..., tokens, D], in float32. `angles` is [..., rotated channels, tokens]."""
    x = x.float()
    if gain is not None and rotary.epsilon is not None:
        x = x * (x.square().mean(-1, keepdim=True) + rotary.epsilon).rsqrt() * gain
    return rotate(x, *_pairs(angles.mT, rotary.interleaved), rotary.interleaved)


def without_rotary(call: Call) -> Call:
    """Returns the same call for a kernel that takes q and k as they are."""
    rotary, operands = call.settings.rotary, call.operands
    if rotary is None:
        return call

    def side(x: Tensor, ids: Tensor | None, place: int) -> Tensor:
        gain = None if operands.gains is None else operands.gains[place]
        return prepared(x if ids is None else zeroed(x, ids), rotary, operands.angles[:, None], gain).to(x.dtype)

    q, k = side(operands.q, operands.q_ids, 0), side(operands.k, operands.k_ids, 1)
    return call.with_settings(rotary=None).with_operands(q=q, k=k, angles=None, gains=None)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)
    return first, second
