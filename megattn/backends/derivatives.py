"""Refuses the derivatives that only the reference back end has, where torch would fail obscurely or give zeros."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from megattn.core.call import Call
from megattn.core.operands import Result


def refuse(backend: str, what: str) -> NoReturn:
    raise RuntimeError(f"backend {backend!r} has no {what}: use backend='reference'")


def first_order_only(backend: str, attend: Callable[[Call], Result], call: Call) -> Result:
    """Runs one of torch's own kernels, so that its gradients refuse to be differentiated again."""
    if torch.compiler.is_compiling() or not call.needs_gradient():
        return attend(call)
    tensors, cotangents = (call.q, call.k, call.v, *call.operands.captured), list[Tensor]()
    trained = iter(_FirstOrder.apply(backend, cotangents, *(x for x in tensors if x.requires_grad)))
    q, k, v, *captured = (next(trained) if x.requires_grad else x for x in tensors)
    result = attend(call.with_operands(q=q, k=k, v=v, captured=tuple(captured)))
    for x in result[:2]:
        if x is not None and x.requires_grad:
            x.register_hook(lambda cotangent: cotangents.append(cotangent) if torch.is_grad_enabled() else None)
    return result


class _FirstOrder(torch.autograd.Function):
    """The identity. Its gradients depend on the inputs and the cotangents, even where the kernel hides that."""

    @staticmethod
    def forward(ctx: Any, backend: str, cotangents: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.backend, ctx.cotangents = backend, cotangents
        ctx.save_for_backward(*tensors)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            gradients = _Refusing.apply(ctx.backend, len(gradients), *gradients, *ctx.saved_tensors, *ctx.cotangents)
            ctx.cotangents.clear()
        return None, None, *gradients


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.backend = backend
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse(ctx.backend, "second derivative")
