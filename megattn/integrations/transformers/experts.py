"""Computes transformers' experts with fixed shapes. No token is dropped, and only the chosen experts do any work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import _grouped_mm

from megattn.backends.pallas import experts as on_xla
from megattn.core.split import Split
from megattn.core.tensor_checks import is_autocasting
from megattn.parallel import Sharding, split_of

_Map = Callable[[Tensor], Tensor]


def is_experts(module: nn.Module) -> bool:
    """transformers gives these attributes to each module whose experts any implementation may compute."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def experts_forward(
    module: Any, sharding: Sharding | None, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes the tokens, [N, hidden], with the experts that each chose and their weights, [N, k]."""
    dtype = torch.get_autocast_dtype(hidden_states.device.type) if is_autocasting(hidden_states) else None
    routes = _Routes(top_k_index, len(module.down_proj), sharding)

    def project(x: Tensor, name: str, factor: Tensor | float = 1.0) -> Tensor:
        weights = getattr(module, name)
        out = routes.multiply(
            x.to(dtype or weights.dtype), weights.to(dtype or weights.dtype), not module.is_transposed
        )
        return (
            out + (getattr(module, f"{name}_bias")[routes.experts] * factor).to(out.dtype) if module.has_bias else out
        )

    x, factor = routes.spread(hidden_states.to(dtype or hidden_states.dtype)), routes.sorted(top_k_weights)
    x = module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(project(x, "down_proj"), routes.experts) * factor
    else:  # With the factor first, the backward pass does not need the last product, and so never recomputes it.
        x = project(x * factor, "down_proj", factor)
    return routes.collect(x).to(dtype or hidden_states.dtype)


class RoutingByComparison(TorchFunctionMode):
    """Picks from a router's scores by comparing. XLA would bring all devices' tokens together for each scatter."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self._experts = experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in ("topk", "gather", "scatter_") or not args or args[0].shape[-1] > self._experts:
            return func(*args, **kwargs)
        x, names = args[0], ("k", "dim") if name == "topk" else ("dim", "index", "value")
        given = dict(zip(names, args[1:], strict=False)) | kwargs
        found = func(x.detach(), *args[1:], **kwargs) if name == "topk" else None
        index = given["index"] if found is None else found.indices
        if given.get("dim", -1) not in (-1, x.dim() - 1) or index.shape[:-1] != x.shape[:-1]:
            return func(*args, **kwargs)
        is_picked = index[..., None] == torch.arange(x.shape[-1], device=x.device)
        if name == "scatter_":
            is_plain = isinstance(given.get("value"), int | float) and len(given) == 3
            return x.masked_fill_(is_picked.any(-2), given["value"]) if is_plain else func(*args, **kwargs)
        values = torch.where(is_picked, x[..., None, :], 0).sum(-1, dtype=x.dtype)
        return values if found is None else torch.return_types.topk((values, index))


class _Routes:
    """Gives each choice of an expert a row, and sorts the rows by expert. On a mesh each device sorts its own."""

    def __init__(self, chosen: Tensor, count: int, sharding: Sharding | None) -> None:
        self._each, self._split, flat = chosen.shape[1], _split_of_tokens(sharding, len(chosen)), chosen.flatten().int()
        if flat.device.type == "xla":
            self.experts, self._order, self._back, self._sizes = on_xla.run("sort", (count,), self._split, flat)
        else:
            self.experts, self._order = flat.sort(stable=True)
            self._back, self._sizes = self._order.argsort(), flat.bincount(minlength=count)

    def spread(self, x: Tensor) -> Tensor:
        return _Transposable.apply(x, self._spread, self._collect)  # type: ignore[no-any-return]

    def collect(self, rows: Tensor) -> Tensor:
        return _Transposable.apply(rows, self._collect, self._spread)  # type: ignore[no-any-return]

    def sorted(self, values: Tensor) -> Tensor:
        """Returns [rows, 1] for a value of each choice."""
        there, back = (lambda x, index=index: self._take(x, index) for index in (self._order, self._back))
        return _Transposable.apply(values.flatten(), there, back)[:, None]  # type: ignore[no-any-return]

    def multiply(self, rows: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        if rows.device.type == "xla":
            return _OnXla.apply(rows, weights, self._sizes, transposed, self._split)  # type: ignore[no-any-return]
        return _grouped_mm(rows, weights.mT if transposed else weights, self._sizes.cumsum(0, dtype=torch.int32))

    def _spread(self, x: Tensor) -> Tensor:
        return self._take(x, self._order.div(self._each, rounding_mode="trunc").to(self._order.dtype))

    def _collect(self, rows: Tensor) -> Tensor:
        return self._take(rows, self._back).unflatten(0, (-1, self._each)).sum(1, dtype=torch.float32).to(rows.dtype)  # type: ignore[no-any-return]

    def _take(self, x: Tensor, index: Tensor) -> Tensor:
        return on_xla.run("take", (), self._split, x, index)[0] if x.device.type == "xla" else x.index_select(0, index)


def _split_of_tokens(sharding: Sharding | None, tokens: int) -> Split | None:
    """Cuts the tokens over as many of the mesh's axes as divide them."""
    if sharding is None:
        return None
    split, axes = split_of(sharding), sharding.batch + sharding.sequence + sharding.heads
    while tokens % split.shards(axes):
        axes = axes[:-1]
    return Split(split.axis_names, split.axis_sizes, split.devices, batch=axes)


class _Transposable(torch.autograd.Function):
    """A linear map whose transpose is known. Autograd would turn each gather into a scatter, which is slow on a TPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Map, back: _Map) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


class _OnXla(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, sizes: Tensor, transposed: bool, split: Split | None) -> Tensor:
        ctx.save_for_backward(x, weights, sizes)
        ctx.transposed, ctx.split = transposed, split
        return on_xla.multiply(x, sizes, weights, transposed, split)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, sizes), needed = ctx.saved_tensors, ctx.needs_input_grad
        left, right = (gradient, x) if ctx.transposed else (x, gradient)
        of_x = on_xla.multiply(gradient, sizes, weights, not ctx.transposed, ctx.split) if needed[0] else None
        return of_x, on_xla.multiply(left, sizes, right, False, ctx.split) if needed[1] else None, None, None, None
