"""Joins the two passes for autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn._spec import Spec
from megattn.backends._blockwise import _passes
from megattn.backends._blockwise._scores import LOG2_E
from megattn.backends._call import Call, Result


@torch.compiler.disable
def attend(call: Call) -> Result:
    out, lse, peak, _ = _Attention.apply(call.spec, call.q, call.k, call.v, call.q_ids, call.k_ids, call.seed)
    return Result(out.to(call.q.dtype), lse, peak / LOG2_E if call.spec.needs_max else None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, q: Tensor, k: Tensor, v: Tensor, *steering: Any) -> tuple[Tensor, ...]:
        outputs = _passes.forward(Call(q, k, v, spec, *steering))
        ctx.spec = spec
        ctx.save_for_backward(q, k, v, *steering, *outputs)
        ctx.mark_non_differentiable(outputs.peak, outputs.total)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, q_ids, k_ids, seed, *outputs = ctx.saved_tensors
        call = Call(q, k, v, ctx.spec, q_ids, k_ids, seed)
        return None, *_passes.backward(call, _passes.Outputs(*outputs), d_out, d_lse), None, None, None
