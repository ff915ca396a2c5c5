"""Completes the swap of a model that was only given `attn_implementation="megattn"`.

transformers tells an attention implementation nothing about a model until it calls for a mask or for attention. The
first such call therefore looks for the model that is running, and gives it the hooks and stored overrides of a swap.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from megattn.swap import _anatomy, _plan, _segments, _sites
from megattn.swap._hf import _trial
from megattn.swap._transformers import IMPLEMENTATION

_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a model, and the arguments with which it was called
# torch has no public way to learn which modules are running. Every call of a module passes through this function.
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__


def adopt_caller(part: Any) -> None:
    """Adopts the running model that has this config or attention module, unless that was done before."""
    if torch.compiler.is_dynamo_compiling():
        _adopt_while_tracing(id(part))
    else:
        calls = list(_calls_in_progress())
        _adopt([model for model, _, _ in calls], id(part), calls)


@torch.compiler.assume_constant_result
def _adopt_while_tracing(part: int) -> bool:
    """torch.compile runs this function while it traces, when the model has no frame to be found by."""
    calls = list(_calls_in_progress())
    if _adopt([model for model, _, _ in calls] + _anatomy.models_in_memory(), part, calls):
        # The trace has already passed the places of the new hooks. Only this private exception makes it start again.
        raise torch._dynamo.exc.UnspecializeRestartAnalysis(restart_reason="megattn added hooks to the model")
    return False


def _calls_in_progress() -> Iterator[_Call]:
    """Yields the calls of transformers models on this thread, from the innermost outwards."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL and _anatomy.is_pretrained(frame.f_locals["self"]):
            yield frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back


def _adopt(models: list[Any], part: int, calls: list[_Call]) -> bool:
    waiting = [model for model in models if not _is_adopted(model) and _holds(model, part)]
    outermost = [x for x in dict.fromkeys(waiting) if not any(x in y.modules() for y in waiting if y is not x)]
    if not [model for model in outermost if complete(model, is_running=True)]:
        return False
    given: dict[str, Any] = {}
    listening = [(found, args, kwargs) for model, args, kwargs in calls if (found := _segments.inbox_in(model))]
    for inbox, args, kwargs in reversed(listening):
        given |= inbox.ids_in(args, kwargs)
    for inbox, args, kwargs in listening[:1]:  # Every later call passes the innermost model's hook, and replaces these.
        inbox.keep(given, (*args, *kwargs.values()), came_late=True)
    return True


def _is_adopted(model: nn.Module) -> bool:
    return (inbox := _segments.inbox_in(model)) is not None and inbox.of_transformers


def _holds(model: Any, part: int) -> bool:
    return any(part in (id(module), id(vars(module).get("config"))) for module in _anatomy.reached_by_ids(model))


def complete(model: Any, is_running: bool) -> bool:
    """Applies the model's plan, and returns whether there was anything to apply."""
    sites = _sites.find(model)
    if not _plan.has_transformers(sites):
        if sites and model.config._attn_implementation == IMPLEMENTATION:
            raise ValueError(
                f"{sites[0].label} ({type(sites[0].module).__name__}) has attention code of its own, which computes "
                "with its dense attention mask and never calls megattn: use another attn_implementation"
            )
        return False
    plan = _plan.of(model, sites)
    if not torch.compiler.is_compiling():
        _trial.rehearse(model, plan)
    stored = _plan.stored(model, sites)
    # A config with no swapped layer is changed in place, because the running call has already read which one it has.
    ours = {id(getattr(site.module, "config", None)) for site in sites if site.name in plan}
    for site in sites:
        if isinstance(stored.get(site.name), str) and id(site.module.config) not in ours:
            site.module.config._attn_implementation_internal = stored[site.name]
    # The running call may have embedded its positions already, and later calls must behave as the first does.
    _plan.apply(model, sites, plan, restart_positions=not is_running)
    return bool(plan or stored)
