"""The kernels as a pair of custom ops, which scan_layers and torch.compile see as single nodes."""

from __future__ import annotations

import torch
from torch import Tensor

from megattn.backends.pallas import bridges
from megattn.backends.two_passes import TwoPasses
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.core.serialization import deserialize
from megattn.hardware import devices


def attend(call: Call, backend: str) -> Result:
    device, settings = call.q.device, call.settings
    if backend == "pallas_call_jax" and device.type not in ("xla", "meta"):
        raise ValueError(f"backend 'pallas_call_jax' runs on XLA tensors, not on {device}: use backend='pallas'")
    if device.type not in ("cpu", "xla", "tpu", "meta"):
        raise ValueError(f"backend 'pallas' runs on XLA, TPU and CPU tensors, not on {device}: use backend='auto'")
    out, lse, *max_logit = _PASSES.run(call, backend, devices.tpu_chip(device.type))
    return Result(
        out, lse.squeeze(2) if settings.needs_lse else None, max_logit[0].detach().squeeze(2) if max_logit else None
    )


def _backward(
    job: str, operands: list[Tensor], outputs: list[Tensor], d_out: Tensor, d_lse: Tensor | None
) -> list[Tensor]:
    return bridges.run(job, [*operands, *outputs[:2], d_out, *([] if d_lse is None else [d_lse])])


def _shapes(job: str, operands: list[Tensor]) -> list[Tensor]:
    q, _, v, *_ = operands
    count = 1 + deserialize(job).settings.needs_max
    statistics = [q.new_empty((*q.shape[:2], 1, q.shape[2]), dtype=torch.float32) for _ in range(count)]
    return [q.new_empty((*q.shape[:3], v.shape[3])), *statistics]


_PASSES = TwoPasses("pallas", bridges.run, _backward, _shapes)
