"""Swaps a module by giving the instance a new `forward`, which leaves its class and its parameters alone."""

from __future__ import annotations

import functools
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from megattn.core.operands import check_shapes, split_segment_ids
from megattn.masks import Mask
from megattn.swap.documents import check_ids
from megattn.swap.family import Family, Wanted
from megattn.swap.layer import Overrides, layer_of, set_layer
from megattn.swap.leaks import refuse_packed
from megattn.swap.request import Request
from megattn.swap.segment_ids import leaks_around, received_ids

Forward = Callable[..., Any]
_registered: dict[type, Forward] = {}


def register(cls: type[nn.Module], forward: Forward) -> None:
    """Teaches `swap_attention` a class of attention module.

    Args:
        cls: The class. A subclass is covered too, unless it has a `forward` of its own.
        forward: Replaces the module's, as `forward(module, attend, *args, **kwargs)`. `attend` is `megattn.attention`
            with the swap's overrides and the model's segment ids filled in, and with no dropout in eval mode.
    """
    if not isinstance(cls, type) or not issubclass(cls, nn.Module):
        raise TypeError(f"register takes a subclass of torch.nn.Module, got {cls!r}")
    if not callable(forward):
        raise TypeError(f"forward must be a function of (module, attend, ...), got {forward!r}")
    _registered[cls] = forward


def with_attend(forward: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(module, functools.partial(attend, module), *args, **kwargs)


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    segment_ids: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    score_mod: Any = None,
) -> Tensor:
    check_shapes(q.shape, k.shape, v.shape, statically_known_true)
    ids = None if segment_ids is None else split_segment_ids(segment_ids, q.shape, k.shape)
    request = Request(q, k, v, mask, ids, scale, softcap, sinks, dropout, score_mod, cross=q.shape[2] > k.shape[2])
    return answer(module, request)


def answer(module: nn.Module, request: Request) -> Tensor:
    """Runs the request with the module's overrides and the segment ids that its model was called with."""
    layer = layer_of(module)
    assert layer is not None
    return layer.attend(with_received_ids(module, request), module.training)


def with_received_ids(module: nn.Module, request: Request) -> Request:
    received = received_ids(module)
    if (segment_ids := received.get("segment_ids")) is not None:
        if request.cross or (request.ids is not None and request.ids[1] is not segment_ids):
            raise ValueError(
                f"the model got segment_ids, but {type(module).__name__} attends across sequences or has documents "
                "or padding of its own: give only one description"
            )
        batch, _, q_len, _ = request.q.shape
        ids = check_ids("segment_ids", segment_ids, batch, request.k.shape[2]).to(request.q.device)
        refuse_packed(leaks_around(module), ids, None, received, ids.shape[1])
        parents = None if (x := received.get("segment_parents")) is None else x.to(ids.device)
        request = replace(request, ids=(ids[:, ids.shape[1] - q_len :], ids), parents=parents)
    return request


class _Swapped(functools.partial[Any]):
    """A `forward` bound to its module, which copies and pickles along with it."""


def set_forward(module: nn.Module, forward: Forward | None) -> None:
    if forward is not None:
        vars(module)["forward"] = _Swapped(forward, module)
    elif isinstance(vars(module).get("forward"), _Swapped):
        del vars(module)["forward"]


class ByForward(Family):
    """The base of the families whose modules are swapped by getting a new `forward`."""

    @abstractmethod
    def forward_for(self, module: nn.Module) -> Forward | None:
        """Returns the function `forward(module, *args, **kwargs)` that stands in for the module's own."""

    def check(self, label: str, module: Any) -> None:
        if not isinstance(vars(module).get("forward"), _Swapped | None):
            raise ValueError(f"another library has wrapped the forward of {label}: swap the model first, then wrap it")

    def overrides(self, module: Any) -> Overrides | None:
        return None if (layer := layer_of(module)) is None else layer.overrides

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        for module, overrides in wanted.items():
            set_layer(module, overrides)
            set_forward(module, None if overrides is None else self.forward_for(module))


class Registered(ByForward):
    """The classes that users have given to `register`."""

    def matches(self, module: nn.Module) -> bool:
        return self.forward_for(module) is not None

    def forward_for(self, module: nn.Module) -> Forward | None:
        for cls in type(module).__mro__:
            if cls in _registered and cls.forward is type(module).forward:  # type: ignore[attr-defined]
                return functools.partial(with_attend, _registered[cls])
        return None


class Unknown(ByForward):
    """Modules that are named like attention but belong to no other family. Swapping one is refused."""

    is_sure = False

    def matches(self, module: nn.Module) -> bool:
        return bool(re.search(r"(Attention|Attn)\d*$", type(module).__name__))

    def forward_for(self, module: nn.Module) -> None:
        return None

    def check(self, label: str, module: Any) -> None:
        raise ValueError(
            f"{label} is a {type(module).__name__}, which megattn does not know: {how_to_register(module)}"
        )


def how_to_register(module: nn.Module) -> str:
    return (
        f"leave it out of `layers`, or describe it with megattn.swap.register({type(module).__name__}, forward). "
        "There, `def forward(module, attend, x)` is a copy of its own forward, with "
        "`attend(q, k, v, megattn.masks.causal())` in place of the softmax and its two products, for q, k and v of "
        "[batch, heads, length, head size]"
    )
