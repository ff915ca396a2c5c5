"""A plan says which layers are swapped, and with which overrides. This module reads a model's plan, and applies one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from megattn.swap import _anatomy, _leaks, _segments, _sites, _twin
from megattn.swap._overrides import Overrides
from megattn.swap._sites import Site
from megattn.swap._transformers import Transformers

Plan = dict[str, Overrides]  # by module name, for the swapped layers only
_Result = TypeVar("_Result")


def of(model: nn.Module, sites: list[Site]) -> Plan:
    plan: Plan = {}
    waiting = stored(model, sites)
    for site in sites:
        if isinstance(overrides := waiting.get(site.name, site.overrides()), Mapping):
            plan[site.name] = dict(overrides)
    return plan


def has_transformers(sites: list[Site]) -> bool:
    return any(isinstance(site.family, Transformers) for site in sites)


def stored(model: nn.Module, sites: list[Site]) -> dict[str, Any]:
    """Returns what `save_pretrained` kept of an earlier swap, if the model has yet to be given it."""
    if not has_transformers(sites):
        return {}
    from megattn.swap._hf import _stored

    return _stored.read(model, sites)


def apply(model: nn.Module, sites: list[Site], plan: Plan, restart_positions: bool = True, trial: bool = True) -> None:
    """Brings the model from any state to this plan. Without the `trial` for leaks, it must be given no packed rows."""
    for name, own in stored(model, sites).items():
        if isinstance(own, str):
            vars(model.get_submodule(name))["_megattn_stock"] = own, None
    for family in _sites.FAMILIES:
        if wanted := {site.module: plan.get(site.name) for site in sites if site.family is family}:
            family.apply(model, wanted)
    # Each transformers model inside gets hooks too, because wrappers such as PEFT's call `forward` and so pass none.
    for module in model.modules():
        if module is model or _segments.inbox_in(module) or _anatomy.is_pretrained(module):
            _listen(module, sites if module is model else _sites.find(module), restart_positions, trial)


def _listen(model: nn.Module, sites: list[Site], restart_positions: bool, trial: bool) -> None:
    parameters, reached, old = _anatomy.parameters_of(model), _anatomy.reached_by_ids(model), _segments.inbox_in(model)
    sites = [site for site in sites if site.module in reached]
    restart_positions |= old is not None and old.first_position is not None
    passes_on = "segment_ids" in parameters or ("**" in parameters and all(s.family.takes_keywords for s in sites))
    hearing = [site.module for site in sites if site.hears_segment_ids]
    deaf = {site.label: site.module for site in sites if not site.hears_segment_ids}
    inbox = _segments.listen(model, hearing, deaf, passes_on)
    if inbox is None or not trial or inbox.deaf:
        return
    # A wrapper around a transformers model, or one block of it, may take any input. It is tried if it takes text.
    pretrained, has_others = _anatomy.is_pretrained(model), not all(isinstance(x.family, Transformers) for x in sites)
    is_needed = _segments.answers_for(model, hearing) and (pretrained or has_others)
    if is_needed or not pretrained:
        # The inbox knows already of the layers that no ids reach.
        unreached = [site for site in sites if not site.hears_segment_ids and isinstance(site.family, Transformers)]
        leaks = _leaks_of(model, {site.name: {} for site in sites if site.overrides() is not None or site in unreached})
        inbox.is_untried = is_needed and leaks.failure is not None
        if is_needed or any(crossing.kind == "state" for crossing in leaks.crossings):
            inbox.learn(model, leaks, restart_positions)


def on_a_twin(model: nn.Module, plan: Plan, run: Callable[[nn.Module], _Result]) -> _Result:
    """Returns `run(twin)`, for a small stand-in for the model that has this plan."""
    return _twin.with_twin(model, lambda twin: apply(twin, _sites.find(twin), plan, trial=False), run)


def _leaks_of(model: nn.Module, plan: Plan) -> _leaks.Leaks:
    def run(twin: nn.Module) -> _leaks.Leaks:
        for inbox in filter(None, map(_segments.inbox_in, twin.modules())):
            inbox.crossings = []
        return _leaks.try_model(twin, _leaks.made_up_call(twin, torch.device("cpu")))

    try:
        return on_a_twin(model, plan, run)
    except Exception as error:  # the user's code, which can fail in any way
        return _leaks.Leaks(failure=repr(error))
