"""Measures our bfloat16 error against float64, and compares it with the error of plain bfloat16 attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megattn import masks
from megattn.bench.table import Check
from megattn.functional import attention

_NAMES = ("out", "dq", "dk", "dv")


def _plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Computes causal attention as eager models do: matmuls in the inputs' dtype, and softmax in float32 or wider."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(torch.ones(q.shape[2], k.shape[2]).triu(1) > 0, -math.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


def errors(backend: str, length: int = 2048) -> dict[str, tuple[float, float]]:
    """Returns (our error, plain attention's error) for the output and for each gradient.

    Each error is the norm of the difference from the exact result, divided by the norm of the exact result.
    """
    generator = torch.Generator().manual_seed(0)
    *qkv, cotangent = (torch.randn(1, heads, length, 128, generator=generator).bfloat16() for heads in (2, 1, 1, 2))

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in qkv]
        out = attend(*leaves)
        return [x.detach().double() for x in (out, *torch.autograd.grad(out, leaves, cotangent.to(dtype)))]

    exact, plain = results(_plain, torch.float64), results(_plain, torch.bfloat16)
    ours = results(partial(attention, mask=masks.causal(), backend=backend), torch.bfloat16)
    return {
        name: (float((a - want).norm() / want.norm()), float((b - want).norm() / want.norm()))
        for name, want, a, b in zip(_NAMES, exact, ours, plain, strict=True)
    }


def measure() -> list[Check]:
    return [
        Check(
            f"{backend}: {name}, where plain attention has {100 * plain:.2f}%", 100 * ours, "%", round(200 * plain, 2)
        )
        for backend in ("pallas", "blockwise")
        for name, (ours, plain) in errors(backend).items()
    ]
