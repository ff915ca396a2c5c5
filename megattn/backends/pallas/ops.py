"""The kernels as a pair of custom ops, which scan_layers and torch.compile see as single nodes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn import masks
from megattn.backends.custom_op import CustomOp
from megattn.backends.pallas import bridges
from megattn.core.call import Call
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Result
from megattn.core.serialization import deserialize
from megattn.core.settings import LOG2_E, KeyShard
from megattn.hardware import devices


def attend(call: Call, backend: str) -> Result:
    device, settings = call.q.device, call.settings
    kind = device.type
    if backend == "pallas_call_jax" and kind not in ("xla", "meta"):
        raise ValueError(f"backend 'pallas_call_jax' runs on XLA tensors, not on {device}: use backend='pallas'")
    if kind not in ("cpu", "xla", "tpu", "meta"):
        raise ValueError(f"backend 'pallas' runs on XLA, TPU and CPU tensors, not on {device}: use backend='auto'")
    out, lse, *rest = _PASSES.run(_aligned(call), backend, devices.tpu_chip(kind))
    if not settings.needs_lse:
        return Result(out)
    max_logit = rest[0].detach().squeeze(2) if rest else None
    offset = max_logit if settings.has_relative_lse(out.dtype) else None
    return Result(out, lse.squeeze(2) / LOG2_E, max_logit if settings.needs_max else None, offset)


def outputs_for(call: Call, result: Result) -> list[Tensor]:
    """Returns the kernel's outputs from which `attend` would make this result."""
    greatest = result.lse_offset if call.settings.has_relative_lse(call.q.dtype) else result.max_logit
    statistics = [result.lse * LOG2_E, *([greatest] if call.settings.returns_max(call.q.dtype) else [])]
    return [result.out.contiguous(), *(x.unsqueeze(2).contiguous() for x in statistics)]


def _aligned(call: Call) -> Call:
    """The kernel reads a mask's tables by whole key blocks. So keys that start inside one get hidden keys in front."""
    if call.settings.key_shard is None or not (count := call.keys.first_key % KEY_BLOCK):
        return call
    own, mask = ~masks.prefix(call.keys.first_key), call.settings.mask
    keys = KeyShard(call.keys.first_key - count, call.keys.k_len)
    padded = call.operands.map_keys(lambda x, axis: F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (count, 0)))
    return Call(call.settings._replace(mask=own if mask is None else mask & own, key_shard=keys), padded)


def _backward(
    job: str, operands: list[Tensor], outputs: list[Tensor], d_out: Tensor, d_lse: Tensor | None
) -> list[Tensor]:
    return bridges.run(job, [*operands, *outputs, d_out, *([] if d_lse is None else [d_lse * LOG2_E])])


def _shapes(job: str, operands: list[Tensor]) -> list[Tensor]:
    q, _, v, *_ = operands
    count = 1 + deserialize(job).settings.returns_max(q.dtype)
    statistics = [q.new_empty((*q.shape[:2], 1, q.shape[2]), dtype=torch.float32) for _ in range(count)]
    return [q.new_empty((*q.shape[:3], v.shape[3])), *statistics]


_PASSES = CustomOp("pallas", bridges.run, _backward, _shapes)
