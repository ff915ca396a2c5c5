"""Joins a back end's forward and backward passes for autograd, and hides them from tracers behind two custom ops.

The ops take a serialized OpJob and a flat list of tensors, so a new setting or operand needs no change here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.backends.torch_compat import below_autograd
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Settings

_library = torch.library.Library("megattn", "FRAGMENT")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class OpJob(NamedTuple):
    """What a pair of ops is asked to compute."""

    settings: Settings
    names: tuple[str, ...]  # the field of Operands to which each tensor belongs
    backend: str
    chip: str | None = None  # the TPU to lower the kernels for. None means Pallas's interpreter.

    def call(self, tensors: Sequence[Tensor]) -> Call:
        return Call(self.settings, Operands.unflatten(self.names, tensors))

    def differentiated(self) -> list[int]:
        """Returns the places of the tensors that get gradients: q, k, v, and then the trained captured inputs."""
        return [0, 1, 2, *(self.names.index("captured") + place for place in self.settings.trained())]


class TwoPasses:
    """Defines the ops `megattn::<name>_forward` and `megattn::<name>_backward`.

    Args:
        forward: Takes (job, operands). Returns the output, lse, and any other statistics.
        backward: Takes (job, operands, outputs, d_out, d_lse), where d_lse is None if no gradient flows through lse.
            Returns the gradients that `OpJob.differentiated` lists.
        shapes: Takes what `forward` does, and returns empty tensors that are shaped like its results.
        eager: The two passes for calls that nothing traces, if they can be faster than the ops. They get the OpJob
            itself, where the others get its serialized form.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., list[Tensor]],
        backward: Callable[..., list[Tensor]],
        shapes: Callable[..., list[Tensor]],
        eager: tuple[Callable[..., list[Tensor]], Callable[..., list[Tensor]]] | None = None,
    ) -> None:
        forward_name, backward_name = f"megattn::{name}_forward", f"megattn::{name}_backward"
        _library.define(f"{name}_forward(str job, Tensor[] operands) -> Tensor[]")
        _library.define(
            f"{name}_backward(str job, Tensor[] operands, Tensor[] outputs, Tensor d_out, Tensor? d_lse) -> Tensor[]"
        )
        _library.impl(forward_name, forward, "CompositeExplicitAutograd")
        _library.impl(backward_name, backward, "CompositeExplicitAutograd")
        torch.library.register_fake(forward_name, shapes)
        torch.library.register_fake(backward_name, _gradient_shapes)
        torch.library.register_autograd(forward_name, self._differentiate_op, setup_context=_save)
        torch.library.register_autograd(backward_name, self._refuse_second_derivative)
        self.name, self.eager = name, eager
        self.forward_op = getattr(torch.ops.megattn, f"{name}_forward").default
        self.backward_op = getattr(torch.ops.megattn, f"{name}_backward").default

    def run(self, call: Call, backend: str, chip: str | None = None) -> Sequence[Tensor]:
        names, tensors = call.operands.flatten()
        for name, x in call.operands.scalars().items():
            if x.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"backend {backend!r} has no gradient for {name}: detach it")
        job = OpJob(call.settings, names, backend, chip)
        if torch.compiler.is_compiling() or type(call.q) not in _PLAIN_TENSORS:
            return self.forward_op(serialize(job), tensors)
        return _Eager.apply(self, job, *tensors)

    def differentiate(
        self, ctx: Any, job: OpJob, cotangents: Sequence[Tensor | None], eager: bool
    ) -> list[Tensor | None]:
        """Returns a gradient, or None, for each operand."""
        saved, (d_out, d_lse, *_) = ctx.saved_tensors, cotangents
        operands, outputs = list(saved[: len(job.names)]), list(saved[len(job.names) :])
        arguments = operands, outputs, torch.zeros_like(outputs[0]) if d_out is None else d_out, d_lse
        # With gradients enabled the caller wants to differentiate again. Only the op has a rule that refuses that.
        if eager and self.eager is not None and not torch.is_grad_enabled():
            gradients = self.eager[1](job, *arguments)
        else:
            gradients = self.backward_op(serialize(job), *arguments)
        by_place = dict(zip(job.differentiated(), gradients, strict=True))
        return [by_place.get(place) for place in range(len(operands))]

    def _differentiate_op(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
        return None, self.differentiate(ctx, deserialize(ctx.job), cotangents, eager=False)

    def _refuse_second_derivative(self, ctx: Any, cotangents: Any) -> None:
        raise RuntimeError(f"backend {self.name!r} has no second derivative: use backend='reference'")


def _save(ctx: Any, inputs: tuple[Any, Sequence[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.job = inputs[0]
    ctx.save_for_backward(*inputs[1], *output)
    ctx.set_materialize_grads(False)


def _gradient_shapes(job: str, operands: list[Tensor], *_: Any) -> list[Tensor]:
    return [operands[place].new_empty(operands[place].shape) for place in deserialize(job).differentiated()]


class _Eager(torch.autograd.Function):
    """The same rules for eager calls. torch's wrapper for an op that takes lists costs more than the rest of a call."""

    @staticmethod
    def forward(ctx: Any, passes: TwoPasses, job: OpJob, *tensors: Tensor) -> tuple[Tensor, ...]:
        if passes.eager is not None:
            output = passes.eager[0](job, tensors)
        else:
            with below_autograd():
                output = passes.forward_op(serialize(job), tensors)
        ctx.passes = passes
        _save(ctx, (job, tensors), output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.passes.differentiate(ctx, ctx.job, cotangents, eager=True)
