"""Any module whose own code calls SDPA, FlexAttention or flash-attn. Only that call is replaced.

torch shows SDPA to a TorchFunctionMode, under any alias. The others are plain Python functions, which may fail before
they reach torch. So each name for one gets a switch, which calls the original unless a swapped module is running.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from megattn import drop_in
from megattn.integrations.references import references
from megattn.integrations.switch import Switch
from megattn.swap.family import Plan
from megattn.swap.leaks import made_up_call
from megattn.swap.plan import on_a_stand_in
from megattn.swap.redirect import Running, threads
from megattn.swap.registered import ByForward, Forward, how_to_register

_SDPA, _UNFLATTEN = torch._C._nn.scaled_dot_product_attention, torch.Tensor.unflatten
_switched: WeakSet[nn.Module] = WeakSet()


class NoCall(ValueError):
    """A swapped module has computed its attention in another way."""


class Calls(ByForward):
    is_sure = False

    def matches(self, module: nn.Module) -> bool:
        return bool(references(module))

    def forward_for(self, module: nn.Module) -> Forward:
        return with_switches if _install_switches(module) else forward

    def dry_run(self, model: nn.Module, plan: Plan) -> None:
        """A model that cannot run on made-up tokens meets the same refusal in its first call."""

        def run(stand_in: nn.Module) -> None:
            arguments, keywords = made_up_call(stand_in, torch.device("cpu"))
            stand_in(*arguments, **keywords)

        try:
            on_a_stand_in(model, plan, run)
        except NoCall:
            raise
        except Exception:  # the user's code, which can fail in any way
            return


class _OnSdpa(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _SDPA and threads.running is not None:
            function = drop_in.scaled_dot_product_attention
        elif function is _UNFLATTEN:
            function = torch.unflatten  # Under a mode, torch.compile breaks its graph inside the method.
        return function(*args, **kwargs) if kwargs else function(*args)


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's own forward, with its attention calls redirected."""
    outer, running = threads.running, Running(module)
    threads.running = running
    try:
        with _OnSdpa():
            result = type(module).forward(module, *args, **kwargs)
    finally:
        threads.running = outer
    if not running.calls:
        raise NoCall(
            f"a swapped {type(module).__name__} called neither SDPA, FlexAttention nor one of flash-attn's functions "
            f"for whole sequences: turn on its setting for one of those, or {how_to_register(module)}"
        )
    return result


def with_switches(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Is `forward` for a module that names other functions than SDPA. A pickle may arrive before its switches."""
    if not torch.compiler.is_compiling() and module not in _switched:
        _install_switches(module)
    return forward(module, *args, **kwargs)


def _install_switches(module: nn.Module) -> bool:
    """Returns whether the module needs any."""
    others = [x for x in references(module) if x.value is not _SDPA and not x.value.__module__.startswith("megattn.")]
    for function, rebind in others:
        if rebind is not None and not isinstance(function, Switch):
            rebind(Switch(function))
    _switched.add(module)
    return bool(others)
