"""Swapping and restoring. Everything is checked before the model is changed."""

from __future__ import annotations

import inspect
import logging
from typing import Any, TypeVar

from torch import nn

from megattn.swap import _adapters, _megatron, _nanogpt, _overrides, _parity, _segments, _sites
from megattn.swap._layer import set_layer
from megattn.swap._report import report
from megattn.swap._sites import Layers, Site

_Model = TypeVar("_Model", bound=nn.Module)
_Plan = dict[str, _overrides.Overrides]  # by module name, for the swapped layers only
_log = logging.getLogger("megattn")


def swap_attention(model: _Model, layers: Layers = None, *, check: Any = None, **overrides: Any) -> _Model:
    """Makes the model's attention layers call `megattn.attention`, in place. Returns the model.

    Parameters and state-dict keys stay as they are. A refusal leaves the model as it was.

    Args:
        model: A Hugging Face, nanoGPT-style or Megatron-Core model, or one with classes given to `swap.register`.
        layers: Layer numbers, or names of modules that hold attention. None is every layer.
        check: A batch, as a tensor, a tuple of arguments or a mapping of keyword arguments. The swap is refused unless
            the model gives the same outputs for it with its own attention and with megattn's.
        **overrides: `mask`, `scale`, `softcap`, `dropout`, `score_mod`, `backend`, `sharding` or `tiling`, in place
            of the layers' own. They add to those of an earlier swap, and None takes one back.
    """
    sites = _sites.find(model)
    if not sites:
        raise ValueError(
            f"found no attention in {type(model).__name__}: name its class with megattn.swap.register(cls, forward)"
        )
    _overrides.merged({}, overrides)
    before, chosen = _plan_of(sites), _sites.choose(sites, layers)
    after = before | {site.name: _overrides.merged(before.get(site.name, {}), overrides) for site in chosen}
    for site in chosen:
        _check_site(site)
    try:
        error = None if check is None else _parity_error(model, sites, after, check)
        _apply(model, sites, after)
    except BaseException:
        _apply(model, sites, before)
        raise
    _parity.record(model, error)
    _log.info("%s", report(model))
    return model


def restore(model: _Model, layers: Layers = None) -> _Model:
    """Gives the layers their own attention back, in place. Returns the model."""
    sites = _sites.find(model)
    chosen = {site.name for site in _sites.choose(sites, layers)}
    _apply(model, sites, {name: kept for name, kept in _plan_of(sites).items() if name not in chosen})
    _parity.record(model, None)
    return model


def _plan_of(sites: list[Site]) -> _Plan:
    return {site.name: overrides for site in sites if (overrides := site.overrides()) is not None}


def _check_site(site: Site) -> None:
    kind = type(site.module).__name__
    if site.family == "unknown":
        raise ValueError(
            f"{site.label} is a {kind}, which megattn does not know: describe it with "
            f"megattn.swap.register({kind}, forward), or leave it out of `layers`"
        )
    if site.family == "transformers":
        if site.module.config.output_attentions:
            raise ValueError("megattn never holds the attention weights: set config.output_attentions to False")
        return
    _adapters.check_replaceable(site.label, site.module)
    if site.family == "megatron":
        _megatron.check_config(site.module.config)
    if site.family == "nanogpt":
        _nanogpt.check(site.label, site.module)


def _parity_error(model: nn.Module, sites: list[Site], plan: _Plan, batch: Any) -> float:
    """Compares without the overrides that are meant to change the result, then tries the batch with them too."""
    neutral = {name: {k: v for k, v in each.items() if k in _overrides.KEEP_THE_RESULT} for name, each in plan.items()}
    _apply(model, sites, {})
    want = _parity.outputs(model, batch)
    _apply(model, sites, dict(neutral))
    error = _parity.compare(_parity.outputs(model, batch), want)
    if any(len(plan[name]) > len(neutral[name]) for name in plan):
        _apply(model, sites, plan)
        _parity.outputs(model, batch)
    return error


def _apply(model: nn.Module, sites: list[Site], plan: _Plan) -> None:
    """Brings the model from any state to this plan."""
    if hugging_face := [site for site in sites if site.family == "transformers"]:
        from megattn.swap._hf import install  # transformers is optional

        install(model, [site.module for site in hugging_face], [s.module for s in hugging_face if s.name in plan])
    for site in sites:
        if isinstance(site.module, _megatron.CoreAttention):
            set_layer(site.module, {**site.module.own_overrides, **plan.get(site.name, {})})
        else:
            set_layer(site.module, plan.get(site.name))
            _adapters.set_forward(site.module, site.forward if site.name in plan else None)
    for module in model.modules():
        if module is model or _segments.listens(module):
            _listen(module, sites if module is model else _sites.find(module))


def _listen(model: nn.Module, sites: list[Site]) -> None:
    parameters = inspect.signature(model.forward).parameters
    passes_on = "segment_ids" in parameters
    if all(site.family == "transformers" for site in sites):
        passes_on |= any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hearing = [site.module for site in sites if site.hears_segment_ids]
    _segments.listen(model, hearing, {s.label: s.module for s in sites if not s.hears_segment_ids}, passes_on)
