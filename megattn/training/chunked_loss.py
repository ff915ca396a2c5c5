"""Computes the output head and its loss for one part of the tokens after another, so that few logits exist at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn.models.gpt import GPT
from megattn.training.runtimes.base import Runtime


def chunked_loss(model: GPT, runtime: Runtime, targets: Tensor, normed: Tensor, weight: Tensor) -> Tensor:
    """Returns `runtime.summed_loss(model.logits(normed, weight), targets)`."""
    chunks, wanted = (model.layout.cut_tokens(x, runtime.config.train.loss_chunks) for x in (normed, targets))

    def loss_of(number: int, chunk: Tensor, weight: Tensor) -> Tensor:
        logits = model.logits(chunk, weight)
        with torch.autocast(runtime.device.type, enabled=False):
            return runtime.summed_loss(logits, wanted[number])

    if torch.is_grad_enabled():
        return _WithGradients.apply(loss_of, runtime.in_turn, weight, *chunks)  # type: ignore[no-any-return]
    total = loss_of(0, chunks[0], weight)
    for number, chunk in enumerate(chunks[1:], 1):
        runtime.in_turn([total, chunk])
        total = total + loss_of(number, chunk, weight)
    return total


class _WithGradients(torch.autograd.Function):
    """Finds a chunk's gradients while its logits exist. Recomputing the logits would cost one more large matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        loss_of: Callable[[int, Tensor, Tensor], Tensor],
        in_turn: Callable[[list[Tensor]], None],
        weight: Tensor,
        *chunks: Tensor,
    ) -> Tensor:
        weight, losses, gradients = weight.detach().requires_grad_(), list[Tensor](), list[Tensor]()
        for number, chunk in enumerate(chunks):
            chunk = chunk.detach().clone()
            if losses:
                in_turn([chunk, losses[-1], gradients[0], gradients[-1]])
            with torch.enable_grad():
                loss = loss_of(number, chunk.requires_grad_(), weight)
            with torch.autocast(chunk.device.type, enabled=False):
                of_weight, of_chunk = torch.autograd.grad(loss, (weight, chunk))
            gradients = [gradients[0] + of_weight if gradients else of_weight, *gradients[1:], of_chunk]
            losses.append(loss.detach())
        ctx.save_for_backward(*gradients)
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *((gradient.float() * scale).to(gradient.dtype) for gradient in ctx.saved_tensors)
