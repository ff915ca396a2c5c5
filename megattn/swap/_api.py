"""Swapping and restoring. Everything is checked before the model is changed."""

from __future__ import annotations

import logging
from typing import Any, TypeVar

from torch import nn

from megattn.swap import _anatomy, _overrides, _parity, _plan, _sites
from megattn.swap._report import report
from megattn.swap._sites import Layers, Site

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger("megattn")


def swap_attention(model: _Model, layers: Layers = None, *, check: Any = None, **overrides: Any) -> _Model:
    """Makes the model's attention layers call `megattn.attention`, in place. Returns the model.

    Parameters and state-dict keys stay as they are. A refusal leaves the model as it was.

    Args:
        model: A Hugging Face, nanoGPT-style or Megatron-Core model, or one with classes given to `swap.register`.
        layers: Layer numbers, or names of modules that hold attention. None is every layer.
        check: A batch, as a tensor, a tuple of arguments or a mapping of keyword arguments. The swap is refused unless
            the model gives the same outputs for it with its own attention and with megattn's.
        **overrides: `mask`, `scale`, `softcap`, `dropout`, `score_mod`, `selector`, `backend`, `sharding` or `tiling`,
            in place of the layers' own. They add to those of an earlier swap, and None takes one back.
    """
    sites = _sites.find(model)
    if not sites:
        raise ValueError(
            f"found no attention in {type(model).__name__}: name its class with megattn.swap.register(cls, forward)"
        )
    _overrides.merged({}, overrides)
    before, chosen = _plan.of(model, sites), _sites.choose(sites, layers)
    # A window or a bias for text is not meant for a tower that reads images, unless `layers` names that.
    text = _anatomy.reached_by_ids(model) if layers is None else set(model.modules())
    neutral = {name: value for name, value in overrides.items() if name in _overrides.KEEP_THE_RESULT}
    after = before | {
        site.name: _overrides.merged(before.get(site.name, {}), overrides if site.module in text else neutral)
        for site in chosen
    }
    for site in chosen:
        site.family.check(site.label, site.module)
    if in_transformers := _plan.has_transformers(sites):
        from megattn.swap._hf import _stored, _trial

        _trial.rehearse(model, after)
    try:
        error = None if check is None else _parity_error(model, sites, after, check)
        _plan.apply(model, sites, after)
    except BaseException:
        _plan.apply(model, sites, before)
        raise
    if in_transformers:
        _stored.write(model, sites, after)
    _parity.record(model, error)
    _log.info("%s", report(model))
    return model


def restore(model: _Model, layers: Layers = None) -> _Model:
    """Gives the layers their own attention back, in place. Returns the model."""
    sites = _sites.find(model)
    chosen = {site.name for site in _sites.choose(sites, layers)}
    after = {name: kept for name, kept in _plan.of(model, sites).items() if name not in chosen}
    _plan.apply(model, sites, after)
    if _plan.has_transformers(sites):
        from megattn.swap._hf import _stored

        _stored.write(model, sites, after)
    _parity.record(model, None)
    return model


def _parity_error(model: nn.Module, sites: list[Site], plan: _plan.Plan, batch: Any) -> float:
    """Returns how far the swap moves the outputs for the batch.

    Overrides that are meant to change the result are left out of the comparison. The batch is then run with them too,
    so that any error in them shows now.
    """
    neutral = {name: {k: v for k, v in each.items() if k in _overrides.KEEP_THE_RESULT} for name, each in plan.items()}
    _plan.apply(model, sites, {}, trial=False)
    want = _parity.outputs(model, batch)
    _plan.apply(model, sites, dict(neutral))
    error = _parity.compare(_parity.outputs(model, batch), want)
    if any(len(plan[name]) > len(neutral[name]) for name in plan):
        _plan.apply(model, sites, plan)
        _parity.outputs(model, batch)
    return error
