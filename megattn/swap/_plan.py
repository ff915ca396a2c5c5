"""A plan says which layers are swapped, and with which overrides. This module reads a model's plan, and applies one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from megattn.swap import _anatomy, _segments, _sites
from megattn.swap._overrides import Overrides
from megattn.swap._sites import Site
from megattn.swap._transformers import Transformers

Plan = dict[str, Overrides]  # by module name, for the swapped layers only


def of(model: nn.Module, sites: list[Site]) -> Plan:
    plan: Plan = {}
    waiting = stored(model, sites)
    for site in sites:
        if isinstance(overrides := waiting.get(site.name, site.overrides()), Mapping):
            plan[site.name] = {name: value for name, value in overrides.items() if value is not None}
    return plan


def has_transformers(sites: list[Site]) -> bool:
    return any(isinstance(site.family, Transformers) for site in sites)


def stored(model: nn.Module, sites: list[Site]) -> dict[str, Any]:
    """Returns what `save_pretrained` kept of an earlier swap, if the model has yet to be given it."""
    if not has_transformers(sites):
        return {}
    from megattn.swap._hf import _stored

    return _stored.read(model, sites)


def apply(model: nn.Module, sites: list[Site], plan: Plan, restart_positions: bool = True) -> None:
    """Brings the model from any state to this plan."""
    for name, own in stored(model, sites).items():
        if isinstance(own, str):
            vars(model.get_submodule(name))["_megattn_stock"] = own, None
    for family in _sites.FAMILIES:
        if wanted := {site.module: plan.get(site.name) for site in sites if site.family is family}:
            family.apply(model, wanted)
    # Each transformers model inside gets hooks too, because wrappers such as PEFT's call `forward` and so pass none.
    for module in model.modules():
        if module is model or _segments.inbox_in(module) or _anatomy.is_pretrained(module):
            _listen(module, sites if module is model else _sites.find(module), restart_positions)


def _listen(model: nn.Module, sites: list[Site], restart_positions: bool) -> None:
    parameters, reached, old = _anatomy.parameters_of(model), _anatomy.reached_by_ids(model), _segments.inbox_in(model)
    sites = [site for site in sites if site.module in reached]
    restart_positions |= old is not None and old.first_position is not None
    passes_on = "segment_ids" in parameters or ("**" in parameters and all(s.family.takes_keywords for s in sites))
    hearing = [site.module for site in sites if site.hears_segment_ids]
    deaf = {site.label: site.module for site in sites if not site.hears_segment_ids}
    inbox = _segments.listen(model, hearing, deaf, passes_on)
    if inbox is not None and restart_positions:
        inbox.restart_positions(model, hearing)
