"""Reports which of a model's attention layers are swapped, and with which overrides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from megattn.swap import _parity, _plan, _sites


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
    sites = _sites.find(model)
    plan = _plan.of(model, sites)
    layers = [(site, plan.get(site.name)) for site in sites]
    return SwapReport(
        tuple(
            LayerReport(
                site.number, site.name, type(site.module).__name__, overrides is not None, dict(overrides or {})
            )
            for site, overrides in layers
        ),
        _parity.recorded(model),
    )


Report = SwapReport  # older pickles refer to the class by this name
