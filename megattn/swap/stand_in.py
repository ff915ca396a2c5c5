"""A copy of a model that runs a few tokens on the CPU in a moment, whatever the size and the device of its weights.

Its weights are made up. So a trial also works before they are loaded, and sees through weights that start at zero.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from megattn.swap.family import families
from megattn.swap.layer import Layer, layer_of
from megattn.swap.request import Request

_Result = TypeVar("_Result")
_MOST_STORED = 1 << 16  # A larger weight is a view of one short row of numbers.


class _DryRunLayer(Layer):
    """Checks the overrides, and computes without them, since they may suit only real lengths and devices."""

    def results(self, request: Request, training: bool) -> list[Tensor]:
        self.check(request)
        return Layer({"backend": "reference"}).results(request, False)


class _Cheaply(TorchDispatchMode):
    """Replaces a product with a large weight by another map of each token's features, which takes no time."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if function.namespace in ("c10d", "_c10d_functional"):
            raise RuntimeError("a copy cannot talk to other ranks")
        if function is aten.embedding.default:
            return args[0][args[1] % len(args[0])]
        if function in (aten.mm.default, aten.addmm.default, aten.bmm.default) and args[-1].stride()[-2:] == (1, 1):
            x, weight = args[-2:]
            return x[..., torch.arange(weight.shape[-1]) * 7 % x.shape[-1]] * weight[..., :1, :].sign() / 2
        return function(*args, **(kwargs or {}))


def with_stand_in(model: nn.Module, swap: Callable[[nn.Module], None], run: Callable[[nn.Module], _Result]) -> _Result:
    """Returns `run(stand_in)`, for an unswapped copy in eval mode that has been handed to `swap`.

    A thread keeps this apart from whatever is active here, such as autocast or a call that is running.
    """

    def work() -> _Result:
        stand_in = _copied(model, {}, torch.Generator().manual_seed(0))
        swap(stand_in)
        for module in stand_in.modules():
            if (layer := layer_of(module)) is not None:
                vars(module)["_megattn"] = _DryRunLayer(layer.overrides)
        # torch.compile gives up for good on any function that it meets under a dispatch mode.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _Cheaply():
            return run(stand_in)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _copied(value: Any, memo: dict[int, Any], random: torch.Generator) -> Any:
    if isinstance(value, Tensor):
        return _made_up(value, random)
    if type(value) in (list, tuple, dict):
        each = [_copied(x, memo, random) for x in (value.values() if type(value) is dict else value)]
        return dict(zip(value, each, strict=True)) if type(value) is dict else type(value)(each)
    if not isinstance(value, nn.Module):
        return next((x for family in families() if (x := family.stand_in_for(value, memo)) is not None), value)
    if id(value) not in memo:
        stand_in = memo[id(value)] = object.__new__(_plain_class(value))
        for name, x in vars(value).items():
            if "hooks" in name and isinstance(x, dict):
                vars(stand_in)[name] = OrderedDict()
            elif not name.startswith("_megattn") and not (callable(x) and hasattr(type(value), name)):
                vars(stand_in)[name] = _copied(
                    dict(x) if name in ("_modules", "_parameters", "_buffers") else x, memo, random
                )
        stand_in.training = False
        if type(stand_in) is not type(value):
            stand_in._parameters["weight"] = _weight((stand_in.out_features, stand_in.in_features), random)
        if "_orig_mod" in stand_in._modules:  # torch.compile's wrapper has its forward as an attribute.
            stand_in.forward = stand_in._modules["_orig_mod"]
    return memo[id(value)]


def _plain_class(module: nn.Module) -> type[Any]:
    """A quantized projection needs its own kernels, and acts on each token as a plain one does."""
    weight = module._parameters.get("weight")
    is_quantized = isinstance(module, nn.Linear) and weight is not None and not weight.is_floating_point()
    return nn.Linear if is_quantized else type(module)


def _made_up(x: Tensor, random: torch.Generator) -> Tensor:
    """One floating-point type keeps the model consistent, even if it was meant to run under autocast."""
    if x.is_floating_point() and (x.is_meta or isinstance(x, nn.Parameter) or x.requires_grad):
        return _weight(tuple(x.shape), random)
    if x.is_meta:  # Such a buffer most often counts positions.
        return torch.arange(x.shape[-1] if x.dim() else 1).expand(x.shape or 1).to(x.dtype).reshape(x.shape)
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)


def _weight(shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    if len(shape) < 2:
        return (1 + torch.rand(shape, generator=random)) / 2
    scale = max(shape[-2:]) ** -0.5
    if torch.Size(shape).numel() <= _MOST_STORED:
        return torch.randn(shape, generator=random) * scale
    return (torch.randn(sum(shape), generator=random) * scale).as_strided(shape, [1] * len(shape))
