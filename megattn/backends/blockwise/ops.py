"""Joins the two passes for autograd. Tracers see them as custom ops, since the plan reads the ids' values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megattn.backends.blockwise import passes
from megattn.backends.blockwise.scores import score_unit
from megattn.backends.custom_op import CustomOp, OpJob
from megattn.core.call import Call
from megattn.core.operands import Result, check_shapes
from megattn.core.serialization import deserialize
from megattn.core.torch_compat import keeping_views


def attend(call: Call) -> Result:
    out, lse, row_max, _ = _PASSES.run(call, "blockwise")
    if not call.settings.needs_lse:
        return Result(out.to(call.q.dtype))
    max_logit = row_max.detach() / score_unit(call.settings)
    return Result(out.to(call.q.dtype), lse, max_logit if call.settings.needs_max else None, lse_offset=max_logit)


def _forward(job: OpJob, operands: Sequence[Tensor]) -> list[Tensor]:
    return list(passes.forward(job.call(operands)))


def _backward(
    job: OpJob, operands: Sequence[Tensor], outputs: list[Tensor], d_out: Tensor, d_lse: Tensor | None
) -> list[Tensor]:
    state = passes.SoftmaxState(*outputs)
    return passes.backward(job.call(operands), state, d_out, torch.zeros_like(state.lse) if d_lse is None else d_lse)


def _shapes(job: str, operands: list[Tensor]) -> list[Tensor]:
    q, _, v, *_ = operands
    rows, dtype = q.shape[:3], torch.promote_types(q.dtype, torch.float32)
    return [q.new_empty(shape, dtype=dtype) for shape in ((*rows, v.shape[3]), rows, rows, rows)]


def _as_op(one_pass: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def run(job: str, operands: list[Tensor], *rest: Any) -> list[Tensor]:
        q, k, v, *_ = operands
        check_shapes(q.shape, k.shape, v.shape)  # In a traced call, the lengths may have been symbolic until now.
        with torch.no_grad():
            return one_pass(deserialize(job), operands, *rest)

    return keeping_views(run)


_PASSES = CustomOp("blockwise", _as_op(_forward), _as_op(_backward), _shapes, eager=(_forward, _backward))
