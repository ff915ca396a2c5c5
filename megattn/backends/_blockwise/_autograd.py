"""Joins the two passes for autograd, and hides them from tracers behind custom ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn._spec import Spec
from megattn.backends._blockwise import _passes
from megattn.backends._blockwise._scores import LOG2_E
from megattn.backends._call import Call, Result
from megattn.backends._spelling import read, spell


def attend(call: Call) -> Result:
    spec, tensors = call.spec, (call.q, call.k, call.v, call.q_ids, call.k_ids, call.seed)
    # The plan reads the ids, which a tracer's tensors do not have. Eager calls skip the op.
    if torch.compiler.is_compiling() or type(call.q) not in (Tensor, torch.nn.Parameter):
        out, lse, peak, _ = _forward_op(*tensors, spell(spec))
    else:
        out, lse, peak, _ = _Attention.apply(spec, *tensors)
    return Result(out.to(call.q.dtype), lse, peak.detach() / LOG2_E if spec.needs_max else None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, q: Tensor, k: Tensor, v: Tensor, *steering: Any) -> tuple[Tensor, ...]:
        outputs = _passes.forward(Call(q, k, v, spec, *steering))
        ctx.spec = spec
        ctx.save_for_backward(q, k, v, *steering, *outputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, q_ids, k_ids, seed, *outputs = ctx.saved_tensors
        call = Call(q, k, v, ctx.spec, q_ids, k_ids, seed)
        return None, *_passes.backward(call, _passes.Outputs(*outputs), d_out, d_lse), None, None, None


_CALL = "Tensor q, Tensor k, Tensor v, Tensor? q_ids, Tensor? k_ids, Tensor? seed, str spec"


def _call(arguments: Sequence[Any]) -> Call:
    q, k, v, q_ids, k_ids, seed, spec = arguments
    return Call(q, k, v, read(spec), q_ids, k_ids, seed)


@torch.library.custom_op("megattn::blockwise", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor, Tensor, Tensor)")
def _forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_passes.forward(_call(arguments)))


@torch.library.custom_op(
    "megattn::blockwise_backward",
    mutates_args=(),
    schema=f"(Tensor[] outputs, Tensor d_out, Tensor d_lse, {_CALL}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(outputs: list[Tensor], d_out: Tensor, d_lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _passes.backward(_call(arguments), _passes.Outputs(*outputs), d_out, d_lse)


@_forward_op.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows, dtype = q.shape[:3], torch.promote_types(q.dtype, torch.float32)
    return tuple(q.new_empty(shape, dtype=dtype) for shape in ((*rows, v.shape[3]), rows, rows, rows))


@_backward_op.register_fake
def _backward_shapes(outputs: list[Tensor], d_out: Tensor, d_lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.spec = inputs[6]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return *_backward_op(list(saved[6:]), d_out, d_lse, *saved[:6], ctx.spec), *[None] * 4


_forward_op.register_autograd(_differentiate, setup_context=_save)
