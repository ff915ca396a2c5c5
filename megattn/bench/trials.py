"""Runs attention on a device, and holds its output and gradients against the float64 reference on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn import masks
from megattn.backends import choice
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.functional import attention
from megattn.hardware import devices

TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 2e-2}  # of each array's largest value, or of 1
_BATCH, _HEADS, _KV_HEADS = 2, 4, 2


class Trial(NamedTuple):
    name: str
    mask: masks.Mask
    length: int
    head_size: int
    trains: bool = True
    softcap: float | None = None
    sinks: bool = False


TRIALS = (
    Trial("training: causal, documents, softcap", masks.causal(), 1024, 128, softcap=2.0),
    Trial("training: window, documents, sinks, odd sizes", masks.window(200), 577, 80, sinks=True),
    Trial("inference: causal, documents", masks.causal(), 384, 64, trains=False),
)


def dtype_for(device: torch.device) -> torch.dtype:
    """What people train in there."""
    return torch.bfloat16 if device.type == "cuda" or devices.tpu_chip(device.type) else torch.float32


def choices(device: torch.device) -> Iterator[tuple[str, choice.Choice]]:
    for purpose, trains, dropout in (("training", True, 0.0), ("with dropout", True, 0.1), ("inference", False, 0.0)):
        x = torch.empty(_BATCH, _HEADS, 256, 64, device="meta", requires_grad=trains)
        yield purpose, choice.explain(Call(Settings(masks.causal(), dropout=dropout), Operands(x, x, x)), device.type)


def errors(trial: Trial, device: torch.device, backend: str) -> dict[str, float]:
    """The greatest error of each result, on the scale of TOLERANCE."""
    dtype = dtype_for(device)
    got = _results(trial, dtype, {"device": device, "dtype": dtype}, backend)
    want = _results(trial, dtype, {"device": "cpu", "dtype": torch.float64}, "reference")
    return {name: float((got[name] - x).abs().max() / x.abs().max().clamp(min=1)) for name, x in want.items()}


def _results(trial: Trial, dtype: torch.dtype, place: dict[str, Any], backend: str) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = [(_BATCH, heads, trial.length, trial.head_size) for heads in (_HEADS, _HEADS, _KV_HEADS, _KV_HEADS)]
    d_out, *drawn = (torch.randn(shape, generator=generator).to(dtype).to(**place) for shape in [*shapes, (_HEADS,)])
    q, k, v, logits = (x.requires_grad_(trial.trains) for x in drawn)
    sinks = logits if trial.sinks else None
    inputs = {name: x for name, x in {"q": q, "k": k, "v": v, "sinks": sinks}.items() if x is not None}
    ids = torch.arange(trial.length) // torch.tensor([[trial.length // 3], [trial.length * 3 // 4]])
    ids[0, -20:] = -1

    out = attention(q, k, v, trial.mask, ids.to(place["device"]), softcap=trial.softcap, sinks=sinks, backend=backend)
    results = {"out": out}
    if trial.trains:
        gradients = torch.autograd.grad(out, list(inputs.values()), d_out)
        results |= {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}
    joined = torch.cat([x.detach().flatten() for x in results.values()]).cpu().double()  # one graph, on a lazy device
    return dict(zip(results, joined.split([x.numel() for x in results.values()]), strict=True))
