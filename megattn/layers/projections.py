"""On XLA, projects straight to and from the kernel's [B, H, S, D].

A TPU stores an array in tiles over its last two dimensions. So cutting a projection's result into heads copies it, and
in a whole layer such copies take longer than the kernels. Cutting the weight instead is nearly free.
"""

from __future__ import annotations

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from megattn.parallel.layout import Layout
from megattn.parallel.layout.base import ParallelLinear


@torch.library.custom_op("megattn::einsum", mutates_args=())
def einsum(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """Stays one matmul of XLA's. Tracing would turn torch.einsum into transposes and reshapes, which merge shards."""
    return torch.einsum(equation, left, right).clone()


@einsum.register_fake
def _(equation: str, left: Tensor, right: Tensor) -> Tensor:
    inputs, result = equation.split("->")
    sizes = dict(zip(inputs.replace(",", ""), (*left.shape, *right.shape), strict=True))
    return left.new_empty([sizes[axis] for axis in result])


def _save(ctx: Any, inputs: tuple[str, Tensor, Tensor], output: Tensor) -> None:
    ctx.axes = inputs[0].replace("->", ",").split(",")
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
    (left, right), (of_left, of_right, result), needed = ctx.saved_tensors, ctx.axes, ctx.needs_input_grad
    return (
        None,
        einsum(f"{result},{of_right}->{of_left}", gradient, right) if needed[1] else None,
        einsum(f"{result},{of_left}->{of_right}", gradient, left) if needed[2] else None,
    )


einsum.register_autograd(_backward, setup_context=_save)


def is_plain(module: nn.Module, stock: tuple[type, ...] = (nn.Linear, ParallelLinear)) -> bool:
    """Says whether reading the module's weights equals calling it. An adapter or a hook may compute something else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    is_stock = type(module) in stock and "forward" not in vars(module)
    return is_stock and not (any(hooks) or _has_global_hooks())


def _has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def suits(linear: nn.Linear, x: Tensor) -> bool:
    """With fewer tokens than the weight has columns, as in decoding, the weight is the larger one to cut."""
    return x.device.type == "xla" and is_plain(linear) and x.shape[0] * x.shape[1] >= min(linear.weight.shape)


def to_heads(linear: nn.Linear, layout: Layout, hidden: Tensor, groups: int, counts: list[int]) -> list[Tensor]:
    """Returns `linear(hidden)` as one [B, S, heads, D] for each of `counts`, its number of heads in a group."""

    def cut(x: Tensor) -> list[Tensor]:
        return [part.flatten(0, 1) for part in x.unflatten(0, (groups, sum(counts), -1)).split(counts, 1)]

    hidden = layout.by_tokens(_cast(hidden))
    parts = [einsum("bse,hde->bhsd", hidden, weight) for weight in cut(_cast(linear.weight))]
    if linear.bias is not None:
        parts = [part + bias[:, None] for part, bias in zip(parts, cut(_cast(linear.bias)), strict=True)]
    return [rearrange(layout.by_heads(part), "b h s d -> b s h d") for part in parts]


def from_heads(linear: nn.Linear, layout: Layout, heads: Tensor) -> Tensor:
    """Returns `linear` of the joined heads, which are [B, S, H, D]. It takes any module, on any device."""
    if not suits(linear, heads):
        return linear(rearrange(heads, "b s h d -> b s (h d)"))  # type: ignore[no-any-return]
    weight = _cast(linear.weight).unflatten(1, heads.shape[2:])
    out = einsum("bhsd,ehd->bse", layout.by_heads(rearrange(_cast(heads), "b s h d -> b h s d")), weight)
    return layout.stream(out if linear.bias is None else out + _cast(linear.bias))


def _cast(x: Tensor) -> Tensor:
    """Autocast does not know the custom op."""
    return x.to(torch.get_autocast_dtype("xla")) if torch.is_autocast_enabled("xla") else x
