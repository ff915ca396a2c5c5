"""Finds a norm's form by running it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from megattn.layers.hf.advice import KEEP_IT


def form_of(norm: nn.Module, name: str, width: int) -> dict[str, Any]:
    """Runs the norm on small and large rows, and returns the settings that give its results."""
    eps, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), getattr(norm, "weight", None)
    shape = "" if weight is None else f" of shape {list(weight.shape)}"
    if isinstance(eps, float) and (weight is None or weight.shape == (width,)):
        generator = torch.Generator().manual_seed(0)
        gamma, *rows = torch.randn(3, width, generator=generator, dtype=torch.float32)
        x = torch.stack([rows[0] * eps**0.5, rows[1] + 1])
        got = torch.func.functional_call(norm, {} if weight is None else {"weight": gamma}, x)
        forms: list[tuple[Any, dict[str, Any]]] = [(1.0, {"qk_l2_norm": True})]
        if weight is not None:
            forms = [
                (gamma + one, {"qk_layernorm": True, "layernorm_zero_centered_gamma": one}) for one in (False, True)
            ]
        for factor, form in forms:
            if torch.allclose(got, F.rms_norm(x, (width,), eps=eps) * factor, atol=1e-5, rtol=1e-5):
                return form | {"layernorm_epsilon": eps}
    raise ValueError(f"its {name}, a {type(norm).__name__}{shape}, is no RMS norm over {width} channels: {KEEP_IT}")
