"""The kernels as custom ops with autograd, which scan_layers and torch.compile see as single nodes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megattn.backends.pallas import bridges
from megattn.backends.pallas.job import Job
from megattn.core.call import Call, Result, for_each_captured
from megattn.core.serialization import deserialize, serialize
from megattn.hardware import devices

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? q_ids, Tensor? k_ids, Tensor? seed, Tensor[] captured"
_library = torch.library.Library("megattn", "FRAGMENT")
_library.define(f"pallas_forward(str job, bool needs_max, {_OPERANDS}) -> Tensor[]")
_library.define(
    f"pallas_backward(str job, {_OPERANDS}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse) -> Tensor[]"
)


def attend(call: Call, backend: str = "pallas") -> Result:
    q, settings, device_type = call.q, call.settings, call.q.device.type
    if backend == "pallas_call_jax" and device_type not in ("xla", "meta"):
        raise ValueError(f"backend 'pallas_call_jax' runs on XLA tensors, not on {q.device}: use backend='pallas'")
    if device_type not in ("cpu", "xla", "tpu", "meta"):
        raise ValueError(f"backend 'pallas' runs on XLA, TPU and CPU tensors, not on {q.device}: use backend='auto'")
    if q.dtype == torch.float64:
        raise TypeError(f"backend {backend!r} has no float64: cast to float32, or use backend='blockwise'")
    split = None if call.sharding is None else call.sharding._split
    job = serialize(Job(backend, settings, split, devices.tpu_chip(device_type)))
    tensors = q, call.k, call.v, call.q_ids, call.k_ids, call.seed
    if torch.compiler.is_compiling() or type(q) is not Tensor:
        out, lse, *row_max = _forward(job, settings.needs_max, *tensors, list(call.captured))
    else:
        out, lse, *row_max = _Eager.apply(job, settings.needs_max, *tensors, *call.captured)
    return Result(
        out, lse.squeeze(2) if settings.needs_lse else None, row_max[0].detach().squeeze(2) if row_max else None
    )


def _run(job: str, *tensors: Any) -> list[Tensor]:
    return bridges.run(job, (*tensors[:6], *tensors[6], *tensors[7:]))


_library.impl("pallas_forward", lambda job, _, *tensors: _run(job, *tensors), "CompositeExplicitAutograd")
_library.impl("pallas_backward", _run, "CompositeExplicitAutograd")
_forward, _backward = torch.ops.megattn.pallas_forward.default, torch.ops.megattn.pallas_backward.default


@torch.library.register_fake("megattn::pallas_forward")
def _forward_shapes(job: str, needs_max: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    stats = [q.new_empty((*q.shape[:2], 1, q.shape[2]), dtype=torch.float32) for _ in range(1 + needs_max)]
    return [q.new_empty((*q.shape[:3], v.shape[3])), *stats]


@torch.library.register_fake("megattn::pallas_backward")
def _backward_shapes(job: str, *tensors: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*tensors[:3], *(tensors[6][place] for place in deserialize(job)[1].trained))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.job = inputs[0]
    ctx.save_for_backward(*inputs[2:8], *inputs[8], *output[:2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
    saved, (d_out, d_lse, *_) = ctx.saved_tensors, cotangents
    d_out = torch.zeros_like(saved[-2]) if d_out is None else d_out
    gradients = _backward(ctx.job, *saved[:6], list(saved[6:-2]), *saved[-2:], d_out, d_lse)
    return None, None, *gradients[:3], None, None, None, for_each_captured(deserialize(ctx.job)[1], gradients[3:])


class _Eager(torch.autograd.Function):
    """The same ops and rules. torch's own wrapper for an op that takes lists costs more than all the rest of a call."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Tensor, ...]:
        inputs = (*flat[:8], list(flat[8:]))
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        *gradients, captured = _differentiate(ctx, list(cotangents))
        return *gradients, *captured


def _refuse_second_derivative(ctx: Any, cotangents: Any) -> None:
    raise RuntimeError("backend 'pallas' has no second derivative: use backend='reference'")


torch.library.register_autograd("megattn::pallas_forward", _differentiate, setup_context=_save)
torch.library.register_autograd("megattn::pallas_backward", _refuse_second_derivative)
