"""Joins the two passes for autograd, and hides them from tracers behind custom ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn.backends.blockwise import passes
from megattn.backends.blockwise.scores import LOG2_E
from megattn.backends.torch_compat import keeping_views
from megattn.core.call import Call, Result, for_each_captured
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Settings


def attend(call: Call) -> Result:
    settings, tensors = call.settings, (call.q, call.k, call.v, call.q_ids, call.k_ids, call.seed)
    # The plan reads the ids, which a tracer's tensors do not have. Eager calls skip the op.
    if torch.compiler.is_compiling() or type(call.q) not in (Tensor, torch.nn.Parameter):
        out, lse, row_max, _ = _forward_op(serialize(settings), *tensors, list(call.captured))
    else:
        out, lse, row_max, _ = _Attention.apply(settings, *tensors, *call.captured)
    return Result(out.to(call.q.dtype), lse, row_max.detach() / LOG2_E if settings.needs_max else None)


def _call(settings: Settings, tensors: Sequence[Any]) -> Call:
    q, k, v, q_ids, k_ids, seed, *captured = tensors
    return Call(q, k, v, settings, q_ids, k_ids, seed, captured=tuple(captured))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Any) -> tuple[Tensor, ...]:
        outputs = passes.forward(_call(settings, tensors))
        ctx.settings = settings
        ctx.save_for_backward(*outputs, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = passes.backward(_call(ctx.settings, saved[4:]), passes.SoftmaxState(*saved[:4]), d_out, d_lse)
        return None, *gradients[:3], None, None, None, *for_each_captured(ctx.settings, gradients[3:])


_CALL = "str spec, Tensor q, Tensor k, Tensor v, Tensor? q_ids, Tensor? k_ids, Tensor? seed, Tensor[] captured"


@torch.library.custom_op("megattn::blockwise", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor, Tensor, Tensor)")
@keeping_views
def _forward_op(settings: str, *tensors: Any) -> tuple[Tensor, ...]:
    return tuple(passes.forward(_call(deserialize(settings), (*tensors[:6], *tensors[6]))))


@torch.library.custom_op(
    "megattn::blockwise_backward",
    mutates_args=(),
    schema=f"(Tensor[] outputs, Tensor d_out, Tensor d_lse, {_CALL}) -> Tensor[]",
)
@keeping_views
def _backward_op(outputs: list[Tensor], d_out: Tensor, d_lse: Tensor, settings: str, *tensors: Any) -> list[Tensor]:
    return passes.backward(
        _call(deserialize(settings), (*tensors[:6], *tensors[6])), passes.SoftmaxState(*outputs), d_out, d_lse
    )


@_forward_op.register_fake
def _forward_shapes(settings: str, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows, dtype = q.shape[:3], torch.promote_types(q.dtype, torch.float32)
    return tuple(q.new_empty(shape, dtype=dtype) for shape in ((*rows, v.shape[3]), rows, rows, rows))


@_backward_op.register_fake
def _backward_shapes(outputs: list[Tensor], d_out: Tensor, d_lse: Tensor, settings: str, *tensors: Any) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x in (*tensors[:3], *(tensors[6][place] for place in deserialize(settings).trained))
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[0]
    ctx.save_for_backward(*output, *inputs[1:7], *inputs[7])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = _backward_op(list(saved[:4]), d_out, d_lse, ctx.settings, *saved[4:10], list(saved[10:]))
    return None, *gradients[:3], None, None, None, for_each_captured(deserialize(ctx.settings), gradients[3:])


_forward_op.register_autograd(_differentiate, setup_context=_save)
