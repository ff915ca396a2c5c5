"""Finds a model's attention modules, and reads or applies a plan, which says what is swapped with which overrides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from megattn.common.errors import suggest
from megattn.swap.family import Family, Plan, families, inside, is_library_model, parameters_of, reached_by_ids
from megattn.swap.layer import Overrides
from megattn.swap.leaks import Findings, made_up_call, try_model
from megattn.swap.registered import Registered, Unknown
from megattn.swap.segment_ids import answers_for, attach_context, context_in
from megattn.swap.stand_in import with_stand_in

Layers = int | str | Iterable[int | str] | None
_REGISTERED, _UNKNOWN = Registered(), Unknown()
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Site:
    """One attention module of a model."""

    name: str
    module: Any
    family: Family
    number: int | None = None

    @property
    def label(self) -> str:
        return self.name or "the model"

    @property
    def supports_segment_ids(self) -> bool:
        return self.family.supports_segment_ids(self.module)

    def overrides(self) -> Overrides | None:
        """Returns the layer's overrides if it is swapped, and otherwise None."""
        return self.family.overrides(self.module)


def find_sites(model: nn.Module) -> list[Site]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = [site for name, module in model.named_modules() if (site := _recognised(name, module))]
    known = [site for site in found if not isinstance(site.family, Unknown)]
    wrappers = [x for x in known if not x.family.is_sure and any(inside(other.name, x.name) for other in known)]
    found, known = ([site for site in sites if site not in wrappers] for sites in (found, known))
    # A class that only sounds like attention is often a wrapper around one that is, or a part of it.
    found = [site for site in found if not any(inside(site.name, other.name) for other in known)]
    found = [site for site in found if site in known or not any(inside(other.name, site.name) for other in found)]
    numbers = [_own_number(site.module) for site in found]
    if all(number is None for number in numbers):
        numbers = list(range(len(found)))
    return [replace(site, number=number) for site, number in zip(found, numbers, strict=True)]


def choose_sites(sites: list[Site], layers: Layers) -> list[Site]:
    if layers is None:
        return sites
    wanted = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    names = {site.name for each in wanted for site in (_named if isinstance(each, str) else _numbered)(sites, each)}
    return [site for site in sites if site.name in names]


def _named(sites: list[Site], name: Any) -> list[Site]:
    if matches := [site for site in sites if site.name == name or inside(site.name, name)]:
        return matches
    raise ValueError(f"layers names {name!r}, which holds no attention; {suggest(name, [s.name for s in sites])}")


def _numbered(sites: list[Site], number: Any) -> list[Site]:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"layers takes layer numbers and module names, got {number!r}")
    numbers, index = sorted({site.number for site in sites if site.number is not None}), operator.index(number)
    if index < 0 and numbers:
        index += numbers[-1] + 1
    if index not in numbers:
        raise ValueError(f"layer {number} is out of range: the layers with attention are {numbers}")
    return [site for site in sites if site.number == index]


def _recognised(name: str, module: nn.Module) -> Site | None:
    return next((Site(name, module, x) for x in (_REGISTERED, *families(), _UNKNOWN) if x.matches(module)), None)


def _own_number(module: nn.Module) -> int | None:
    if isinstance(number := getattr(module, "layer_idx", None), int):
        return number
    return number - 1 if isinstance(number := getattr(module, "layer_number", None), int) else None


def plan_of(model: nn.Module, sites: list[Site]) -> Plan:
    plan: Plan = {}
    waiting = {name: x for family, own in by_family(sites).items() for name, x in family.load(model, own).items()}
    for site in sites:
        if isinstance(overrides := waiting.get(site.name, site.overrides()), Mapping):
            plan[site.name] = dict(overrides)
    return plan


def by_family(sites: list[Site]) -> dict[Family, dict[str, Any]]:
    """Returns each family's modules by name."""
    found: dict[Family, dict[str, Any]] = {}
    for site in sites:
        found.setdefault(site.family, {})[site.name] = site.module
    return found


def save_plan(model: nn.Module, sites: list[Site], plan: Plan) -> None:
    for family in families():  # A library's model may hold only layers of another family.
        family.save(model, by_family(sites).get(family, {}), plan)


def apply_plan(model: nn.Module, sites: list[Site], plan: Plan, trial: bool = True) -> None:
    """Brings the model from any state to this plan. Without the `trial` for leaks, it must be given no packed rows."""
    apply_overrides(model, sites, plan)
    # Each library's model inside gets hooks too, because wrappers such as PEFT's call `forward` and so pass none.
    for module in model.modules():
        if module is model or context_in(module) or is_library_model(module):
            _attach(module, sites if module is model else find_sites(module), trial)


def apply_overrides(model: nn.Module, sites: list[Site], plan: Plan) -> None:
    """Is enough for a plan that swaps the same layers as the present one."""
    for family, modules in by_family(sites).items():
        family.apply(model, {module: plan.get(name) for name, module in modules.items()})


def _attach(model: nn.Module, sites: list[Site], trial: bool) -> None:
    parameters, reached = parameters_of(model), reached_by_ids(model)
    sites = [site for site in sites if site.module in reached]
    passes_on = "segment_ids" in parameters or ("**" in parameters and all(s.family.takes_keywords for s in sites))
    supported = [site.module for site in sites if site.supports_segment_ids]
    unsupported = {site.label: site.module for site in sites if not site.supports_segment_ids}
    context = attach_context(model, supported, unsupported, passes_on)
    if context is None or not trial or context.unsupported:
        return
    # A wrapper around a library's model, or one block of it, may take any input. It is tried if it takes text.
    of_a_library, has_others = is_library_model(model), not all(x.family.takes_keywords for x in sites)
    is_needed = answers_for(model, supported) and (of_a_library or has_others)
    if is_needed or not of_a_library:
        # The context knows already of the layers that no ids reach.
        unreached = [site for site in sites if not site.supports_segment_ids and site.family.takes_keywords]
        findings = _leaks_of(
            model, {site.name: {} for site in sites if site.overrides() is not None or site in unreached}
        )
        context.is_untried = is_needed and findings.failure is not None
        if is_needed or any(leak.kind == "state" for leak in findings.leaks):
            context.learn(model, findings)


def on_a_stand_in(model: nn.Module, plan: Plan, run: Callable[[nn.Module], _Result]) -> _Result:
    """Returns `run(stand_in)`, for a small stand-in for the model that has this plan."""
    return with_stand_in(model, lambda stand_in: apply_plan(stand_in, find_sites(stand_in), plan, trial=False), run)


def _leaks_of(model: nn.Module, plan: Plan) -> Findings:
    def run(stand_in: nn.Module) -> Findings:
        for context in filter(None, map(context_in, stand_in.modules())):
            context.leaks = []
        return try_model(stand_in, made_up_call(stand_in, torch.device("cpu")))

    try:
        return on_a_stand_in(model, plan, run)
    except Exception as error:  # the user's code, which can fail in any way
        return Findings(failure=repr(error))
