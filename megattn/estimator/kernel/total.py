"""Chooses a front end, and adds up a function's kernels and the XLA operations around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from megattn.common.imports import installed
from megattn.estimator.kernel import compiled
from megattn.estimator.kernel.report import Estimate
from megattn.hardware.chips import CHIPS, Chip, CoreRates
from megattn.hardware.environment import offline_tpu

if TYPE_CHECKING:
    from megattn.estimator.kernel.control import Kernel

RATES = {name: chip.rates for name, chip in CHIPS.items() if chip.rates is not None}  # only the modelled chips
_kernels: WeakKeyDictionary[Any, dict[Any, Kernel]] = WeakKeyDictionary()  # by jaxpr, then by chip and grid


def rates_of(name: str) -> CoreRates:
    if name not in RATES:
        raise ValueError(f"the estimator has no model of chip {name!r}: choose one of {', '.join(RATES)}")
    return RATES[name]


def usual_method() -> str:
    """Returns the key of METHODS that `estimate` takes unless it is asked to be quick."""
    return "compiler" if installed("libtpu") else "layout"


def estimate(chip: str, fn: Callable[..., Any], *args: Any, quick: bool = False) -> Estimate:
    """Estimates the time and the temporary memory of `fn(*args)` on `chip`.

    It uses the TPU compiler if libtpu is installed, and otherwise Mosaic's layout passes. `quick` prefers those.

    Pass a ShapeDtypeStruct for plain data, and a real array for anything that steers the kernels' control flow, such as
    segment ids. XLA's branches, large matmuls outside a kernel and branches on vector data cannot be estimated, and
    raise an error.
    """
    rates_of(chip)
    if has_compiler := usual_method() == "compiler":
        compiled.prepare()
    from megattn.estimator.kernel import mosaic  # loads JAX

    can_lay_out = CHIPS[chip].pipeline is not None and mosaic.has_passes()
    if has_compiler and not (quick and can_lay_out):
        return compiled.estimate(CHIPS[chip], fn, args)
    if not can_lay_out:
        lack = "this jaxlib lacks Mosaic's layout passes" if CHIPS[chip].pipeline else f"only it has a model of {chip}"
        raise ValueError(f"the TPU compiler is missing, and {lack}: pip install 'megattn[xla]' for libtpu")
    with offline_tpu:
        return _from_layout(CHIPS[chip], fn, args)


def _from_layout(chip: Chip, fn: Callable[..., Any], args: Sequence[Any]) -> Estimate:
    from megattn.estimator.kernel import control, mosaic
    from megattn.estimator.kernel.operands import Trace

    trace, kernels, rates = Trace(fn, args), [], rates_of(chip.name)
    for name, operands, equation in trace.kernels:
        known, key = _kernels.setdefault(equation.params["jaxpr"], {}), (chip.name, equation.params["grid_mapping"])
        if key not in known:
            known[key] = control.Kernel(chip, mosaic.laid_out(chip, equation))
        kernels.append((name, known[key].run(operands)))
    return Estimate(rates, kernels, trace.traffic / rates.hbm, trace.temporary, "layout")
