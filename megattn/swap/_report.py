"""Says which of a model's attention layers are swapped, and how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from megattn.swap import _parity, _sites


@dataclass(frozen=True)
class LayerReport:
    number: int | None
    name: str
    kind: str  # the module's class
    swapped: bool
    overrides: dict[str, Any]

    def __str__(self) -> str:
        settings = [f"{name}={getattr(value, '__name__', value)}" for name, value in self.overrides.items()]
        state = ", ".join(["megattn", *settings]) if self.swapped else "its own attention"
        return f"{'-' if self.number is None else self.number:>3}  {self.name} ({self.kind}): {state}"


@dataclass(frozen=True)
class SwapReport:
    layers: tuple[LayerReport, ...]
    parity_error: float | None  # of the latest swap, if it had `check`

    def __str__(self) -> str:
        lines = [f"{sum(layer.swapped for layer in self.layers)} of {len(self.layers)} attention layers are swapped"]
        lines += map(str, self.layers)
        if self.parity_error is not None:
            lines.append(f"On the checked batch, outputs differ by {self.parity_error:.1e} of their size")
        return "\n".join(lines)


def report(model: nn.Module) -> SwapReport:
    """The model's attention layers as they are now, swapped or not. Print it for a table."""
    layers = [(site, site.overrides()) for site in _sites.find(model)]
    return SwapReport(
        tuple(
            LayerReport(
                site.number, site.name, type(site.module).__name__, overrides is not None, dict(overrides or {})
            )
            for site, overrides in layers
        ),
        _parity.recorded(model),
    )


Report = SwapReport  # the name under which 6d2b7b5 pickled it
