"""Joins a back end's forward and backward passes for autograd, and hides them from tracers behind two custom ops.

The ops take a serialized OpJob and a flat list of tensors, so a new setting or operand needs no change here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from megattn.backends.derivatives import refuse
from megattn.backends.saved_activations import is_keeping, run_or_replay
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Settings
from megattn.core.torch_compat import below_autograd, is_batched_cotangent, is_transformed, is_watched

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
        """Returns the places of the tensors that get gradients: q, k, v, the trained captured inputs, the gains."""
        trained = [self.names.index("captured") + place for place in self.settings.trained()]
        return [0, 1, 2, *trained, *(place for place, name in enumerate(self.names) if name == "gains")]


class CustomOp:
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
        _library.impl(forward_name, _keepable(forward), "CompositeExplicitAutograd")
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
        if is_transformed():
            return self._run_transformed(job, tensors)
        if torch.compiler.is_compiling() or (type(call.q) not in _PLAIN_TENSORS and not is_keeping()):
            return self.forward_op(serialize(job), tensors)
        return _Eager.apply(self, job, *tensors)

    @torch.compiler.disable(reason="torch.func and forward mode compile only with backend='reference'")
    def _run_transformed(self, job: OpJob, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Under these transforms a custom op has no gradient, and would drop a tangent in silence."""
        return _Transformed.apply(self, job, *tensors)

    def differentiate(
        self, ctx: Any, job: OpJob, cotangents: Sequence[Tensor | None], eager: bool
    ) -> list[Tensor | None]:
        """Returns a gradient, or None, for each operand."""
        saved, (d_out, d_lse, *_) = ctx.saved_tensors, cotangents
        operands, outputs = list(saved[: len(job.names)]), list(saved[len(job.names) :])
        arguments = operands, outputs, torch.zeros_like(outputs[0]) if d_out is None else d_out, d_lse
        if is_batched_cotangent(arguments[2]) or (d_lse is not None and is_batched_cotangent(d_lse)):
            refuse(self.name, "batched backward pass, except through torch.func.jacrev or torch.vmap")
        if is_transformed():
            given = [x for x in arguments[2:] if x is not None]
            gradients = _TransformedBackward.apply(self, (job, len(outputs)), *operands, *outputs, *given)
        elif eager and self.eager is not None and not (torch.is_grad_enabled() or is_watched()):
            # With gradients enabled the caller wants to differentiate again. Only the op has a rule that refuses that.
            gradients = self.eager[1](job, *arguments)
        else:
            gradients = self.backward_op(serialize(job), *arguments)
        by_place = dict(zip(job.differentiated(), gradients, strict=True))
        return [by_place.get(place) for place in range(len(operands))]

    def _differentiate_op(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
        return None, self.differentiate(ctx, deserialize(ctx.job), cotangents, eager=False)

    def _refuse_second_derivative(self, ctx: Any, cotangents: Any) -> None:
        refuse(self.name, "second derivative")


def _keepable(forward: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """A compiled block reaches the op without `_Eager`. It gets copies of what is kept, as it may write to them."""

    def run(job: str, operands: list[Tensor]) -> list[Tensor]:
        if not is_keeping():
            return forward(job, operands)
        return [x.clone() for x in run_or_replay(lambda: forward(job, operands))]

    return run


def _save(ctx: Any, inputs: tuple[Any, Sequence[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.job = inputs[0]
    ctx.save_for_backward(*inputs[1], *output)
    ctx.set_materialize_grads(False)


def _gradient_shapes(job: str, operands: list[Tensor], *_: Any) -> list[Tensor]:
    return [operands[place].new_empty(operands[place].shape) for place in deserialize(job).differentiated()]


class _Eager(torch.autograd.Function):
    """The same rules for eager calls. torch's wrapper for an op that takes lists costs more than the rest of a call."""

    @staticmethod
    def forward(ctx: Any, passes: CustomOp, job: OpJob, *tensors: Tensor) -> tuple[Tensor, ...]:
        def run() -> Sequence[Tensor]:
            if passes.eager is not None and not is_watched():
                return passes.eager[0](job, tensors)
            with below_autograd():
                return passes.forward_op(serialize(job), tensors)

        output, ctx.passes = run_or_replay(run), passes
        _save(ctx, (job, tensors), output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.passes.differentiate(ctx, ctx.job, cotangents, eager=True)


class _Transformed(torch.autograd.Function):
    """The same rules in the form that torch.func needs, which is slower to call."""

    @staticmethod
    def forward(passes: CustomOp, job: OpJob, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(passes.forward_op(serialize(job), tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.passes, job, *tensors = inputs
        _save(ctx, (job, tensors), output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.passes.differentiate(ctx, ctx.job, cotangents, eager=False)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        refuse(ctx.passes.name, "forward-mode derivative")

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], passes: CustomOp, job: Any, *tensors: Tensor) -> tuple[Any, Any]:
        """Takes one sample at a time. Joining them along the batch would change what `b` is in a mod and in dropout."""
        samples = (
            [x if axis is None else x.select(axis, n) for x, axis in zip(tensors, axes[2:], strict=True)]
            for n in range(info.batch_size)
        )
        results = tuple(map(torch.stack, zip(*(cls.apply(passes, job, *sample) for sample in samples), strict=True)))
        return results, (0,) * len(results)


class _TransformedBackward(_Transformed):
    @staticmethod
    def forward(passes: CustomOp, task: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`task` is the job and its number of outputs. The tensors are its operands, outputs and cotangents."""
        job, count = task
        start, stop = len(job.names), len(job.names) + count
        d_out, d_lse = (*tensors[stop:], None)[:2]
        return tuple(passes.backward_op(serialize(job), tensors[:start], tensors[start:stop], d_out, d_lse))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.passes = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> NoReturn:
        refuse(ctx.passes.name, "second derivative")
