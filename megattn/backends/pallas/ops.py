"""The kernels as a pair of custom ops, which scan_layers and torch.compile see as single nodes."""

from __future__ import annotations

import torch
from torch import Tensor

from megattn.backends.pallas import bridges
from megattn.backends.two_passes import TwoPasses
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.core.serialization import deserialize
from megattn.core.settings import LOG2_E
from megattn.hardware import devices


def attend(call: Call, backend: str) -> Result:
    device, settings = call.q.device, call.settings
    if backend == "pallas_call_jax" and device.type not in ("xla", "meta"):
        raise ValueError(f"backend 'pallas_call_jax' runs on XLA tensors, not on {device}: use backend='pallas'")
    if device.type not in ("cpu", "xla", "tpu", "meta"):
        raise ValueError(f"backend 'pallas' runs on XLA, TPU and CPU tensors, not on {device}: use backend='auto'")
    out, lse, *rest = _PASSES.run(call, backend, devices.tpu_chip(device.type))
    if not settings.needs_lse:
        return Result(out)
    max_logit = rest[0].detach().squeeze(2) if rest else None
    offset = max_logit if settings.has_relative_lse(out.dtype) else None
    return Result(out, lse.squeeze(2) / LOG2_E, max_logit if settings.needs_max else None, offset)


def _backward(
    job: str, operands: list[Tensor], outputs: list[Tensor], d_out: Tensor, d_lse: Tensor | None
) -> list[Tensor]:
    return bridges.run(job, [*operands, *outputs, d_out, *([] if d_lse is None else [d_lse * LOG2_E])])


def _shapes(job: str, operands: list[Tensor]) -> list[Tensor]:
    q, _, v, *_ = operands
    count = 1 + deserialize(job).settings.returns_max(q.dtype)
    statistics = [q.new_empty((*q.shape[:2], 1, q.shape[2]), dtype=torch.float32) for _ in range(count)]
    return [q.new_empty((*q.shape[:3], v.shape[3])), *statistics]


_PASSES = TwoPasses("pallas", bridges.run, _backward, _shapes)
