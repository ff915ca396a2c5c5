"""Norms in the forms that models use."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """A zero-centred norm multiplies by 1 + weight, and so its weight starts at 0."""

    def __init__(self, size: int, eps: float, zero_centered: bool = False) -> None:
        self.zero_centered = zero_centered
        super().__init__(size, eps)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        wide = torch.promote_types(x.dtype, weight.dtype)
        if self.zero_centered:  # In bfloat16, 1 + weight would lose a small weight.
            wide = torch.promote_types(wide, torch.float32)
            weight = 1 + weight.to(wide)
        return F.rms_norm(x.to(wide), self.normalized_shape, weight.to(wide), self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    """torch_xla lowers torch's own by merging rows and tokens, which gathers a sharded batch onto every device."""

    def forward(self, input: Tensor) -> Tensor:
        centered = input - input.mean(-1, keepdim=True)
        return F.rms_norm(centered, self.normalized_shape, self.weight, self.eps) + self.bias


def normalize(x: Tensor, norm: nn.Module | None) -> Tensor:
    """Applies the norm in its weight's dtype, since under autocast x has a narrower one."""
    if norm is None:
        return x
    weight = getattr(norm, "weight", None)
    return norm(x if weight is None else x.to(weight.dtype)).to(x.dtype)  # type: ignore[no-any-return]
