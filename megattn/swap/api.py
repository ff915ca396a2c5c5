"""Swapping, restoring and reporting. Everything is checked before the model is changed."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from megattn.hardware.devices import full_float32, to_host
from megattn.swap.family import Plan, reached_by_ids, tensors_in
from megattn.swap.layer import KEEP_THE_RESULT, Overrides, merged_overrides
from megattn.swap.plan import Layers, Site, apply_plan, by_family, choose_sites, find_sites, plan_of, save_plan

# These tolerances are fractions of the largest output. Rounding errors in a deep model stay well below them.
_FULL_PRECISION, _HALF_PRECISION = 2e-4, 5e-2
_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger("megattn")


def arguments_in(batch: Any, name: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of one call. Those other than tensors are copies, because a KV cache grows with each."""
    if isinstance(batch, Mapping):
        return (), {key: x if isinstance(x, Tensor) else copy.deepcopy(x) for key, x in batch.items()}
    if not isinstance(batch, Tensor | tuple | list):
        raise TypeError(f"{name} must be a batch: a tensor, a tuple of arguments or a mapping of them, got {batch!r}")
    return (batch,) if isinstance(batch, Tensor) else tuple(batch), {}


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _outputs(model: nn.Module, batch: Any) -> list[Tensor]:
    """Runs the model on `batch` in eval mode, and returns its floating-point outputs without the padded positions."""
    args, kwargs = arguments_in(batch, "check")
    if kwargs.get("segment_ids") is not None:
        raise ValueError("the model's own attention knows no segment_ids: leave them out of the batch in `check`")
    with evaluating(model), full_float32({weight.device.type for weight in model.parameters()}):
        found = [to_host(x) for x in tensors_in(model(*args, **kwargs)) if x.is_floating_point()]
    if not found:
        raise ValueError(f"check found no floating-point tensor among the outputs of {type(model).__name__}")
    real = kwargs.get("attention_mask")
    if not isinstance(real, Tensor) or real.dim() != 2:
        return found
    # We keep only per-token outputs if there are any. With left padding, a loss includes the prediction of the last pad
    # token, on which no two implementations agree.
    return [x[real.cpu().bool()] for x in found if x.shape[:2] == real.shape] or found


def _compare(got: list[Tensor], want: list[Tensor]) -> float:
    """Returns the largest difference, as a fraction of the largest value in the same output.

    Raises a ValueError if the difference exceeds the tolerance for the outputs' precision.
    """
    errors = [
        torch.where(a == b, 0, a.float() - b.float()).abs().max()
        / b.float().nan_to_num(0, 0, 0).abs().max().clamp(1e-12)
        for a, b in zip(got, want, strict=True)
    ]
    error = torch.stack(errors).max().item()
    limit = _HALF_PRECISION if any(x.itemsize < 4 for x in want) else _FULL_PRECISION
    if not error <= limit:
        raise ValueError(
            f"the swap changes the outputs for the batch in `check` by {error:.2g} of their size, above {limit:g}, "
            "so the model is left as it was. Check in float32 if it is in half precision, and with an unpacked batch "
            "if this one is packed: the model's own attention may let documents see each other"
        )
    return error


def _record_parity(model: nn.Module, error: float | None) -> None:
    if error is None:
        vars(model).pop("_megattn_parity", None)
    else:
        vars(model)["_megattn_parity"] = error


def _recorded_parity(model: nn.Module) -> float | None:
    error: float | None = vars(model).get("_megattn_parity")
    return error


@dataclass(frozen=True)
class LayerReport:
    number: int | None
    name: str
    kind: str  # the name of the module's class
    swapped: bool
    overrides: dict[str, Any]

    def __str__(self) -> str:
        settings = [f"{name}={getattr(value, '__name__', value)}" for name, value in self.overrides.items()]
        state = ", ".join(["megattn", *settings]) if self.swapped else "its own attention"
        return f"{'-' if self.number is None else self.number:>3}  {self.name} ({self.kind}): {state}"


@dataclass(frozen=True)
class SwapReport:
    layers: tuple[LayerReport, ...]
    parity_error: float | None  # the error that the latest swap measured, if it was given `check`

    def __str__(self) -> str:
        lines = [f"{sum(layer.swapped for layer in self.layers)} of {len(self.layers)} attention layers are swapped"]
        lines += map(str, self.layers)
        if self.parity_error is not None:
            lines.append(f"On the checked batch, outputs differ by {self.parity_error:.1e} of their size")
        return "\n".join(lines)


def report(model: nn.Module) -> SwapReport:
    """Returns a report on all the model's attention layers, swapped or not. Printing the report shows a table."""
    sites = find_sites(model)
    plan = plan_of(model, sites)
    layers = [(site, plan.get(site.name)) for site in sites]
    return SwapReport(
        tuple(
            LayerReport(
                site.number, site.name, type(site.module).__name__, overrides is not None, dict(overrides or {})
            )
            for site, overrides in layers
        ),
        _recorded_parity(model),
    )


def swap_attention(model: _Model, layers: Layers = None, *, check: Any = None, **overrides: Any) -> _Model:
    """Makes the model's attention layers call `megattn.attention`, in place. Returns the model.

    Parameters and state-dict keys stay as they are. A refusal leaves the model as it was.

    Args:
        model: One of Hugging Face or Megatron-Core, one whose code calls SDPA, FlexAttention or flash-attn, one in
            the style of minGPT, or one with classes given to `swap.register`.
        layers: Layer numbers, or names of modules that hold attention. None is every layer.
        check: A batch, as a tensor, a tuple of arguments or a mapping of keyword arguments. The swap is refused unless
            the model gives the same outputs for it with its own attention and with megattn's.
        **overrides: `mask`, `scale`, `softcap`, `dropout`, `score_mod`, `selector`, `backend`, `sharding` or `tiling`,
            in place of the layers' own. They add to those of an earlier swap, and None takes one back.
    """
    sites, before, after = planned(model, layers, overrides)
    try:
        error = None if check is None else _parity_error(model, sites, after, check)
        apply_plan(model, sites, after)
    except BaseException:
        apply_plan(model, sites, before)
        raise
    save_plan(model, sites, after)
    _record_parity(model, error)
    _log.info("%s", report(model))
    return model


def planned(model: nn.Module, layers: Layers, overrides: Overrides) -> tuple[list[Site], Plan, Plan]:
    """Returns the model's layers, its plan, and the plan after this swap. It raises if that must be refused."""
    sites = find_sites(model)
    if not sites:
        raise ValueError(
            f"found no attention in {type(model).__name__}: name its class with megattn.swap.register(cls, forward)"
        )
    merged_overrides({}, overrides)
    before, chosen = plan_of(model, sites), choose_sites(sites, layers)
    # A window or a bias for text is not meant for a tower that reads images, unless `layers` names that.
    text = reached_by_ids(model) if layers is None else set(model.modules())
    neutral = {name: value for name, value in overrides.items() if name in KEEP_THE_RESULT}
    after = before | {
        site.name: merged_overrides(before.get(site.name, {}), overrides if site.module in text else neutral)
        for site in chosen
    }
    for site in chosen:
        site.family.check(site.label, site.module)
    for family in by_family(sites):
        family.dry_run(model, after)
    return sites, before, after


def restore(model: _Model, layers: Layers = None) -> _Model:
    """Gives the layers their own attention back, in place. Returns the model."""
    sites = find_sites(model)
    chosen = {site.name for site in choose_sites(sites, layers)}
    after = {name: kept for name, kept in plan_of(model, sites).items() if name not in chosen}
    apply_plan(model, sites, after)
    save_plan(model, sites, after)
    _record_parity(model, None)
    return model


def _parity_error(model: nn.Module, sites: list[Site], plan: Plan, batch: Any) -> float:
    """Returns how far the swap moves the outputs for the batch.

    Overrides that are meant to change the result are left out of the comparison. The batch is then run with them too,
    so that any error in them shows now.
    """
    neutral = {name: {k: v for k, v in each.items() if k in KEEP_THE_RESULT} for name, each in plan.items()}
    apply_plan(model, sites, {}, trial=False)
    want = _outputs(model, batch)
    apply_plan(model, sites, dict(neutral))
    error = _compare(_outputs(model, batch), want)
    if any(len(plan[name]) > len(neutral[name]) for name in plan):
        apply_plan(model, sites, plan)
        _outputs(model, batch)
    return error
