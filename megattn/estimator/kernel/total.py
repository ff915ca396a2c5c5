"""Compiles a function for an absent TPU, and adds up its kernels and the XLA ops around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from megattn.estimator.kernel import dumps, hlo, machine
from megattn.estimator.kernel.report import Estimate
from megattn.hardware.chips import CHIPS, CoreRates

RATES = {name: chip.rates for name, chip in CHIPS.items() if chip.rates is not None}  # only the modelled chips


def rates_of(name: str) -> CoreRates:
    if name not in RATES:
        raise ValueError(f"the estimator has no model of chip {name!r}: choose one of {', '.join(RATES)}")
    return RATES[name]


def estimate(chip: str, fn: Callable[..., Any], *args: Any) -> Estimate:
    """Estimates the time and the temporary memory of `fn(*args)` on `chip`.

    Pass a ShapeDtypeStruct for plain data, and a real array for anything that steers the kernels' control flow, such as
    segment ids. XLA loops, large matmuls outside a kernel and branches on vector data cannot be estimated, and raise an
    error.
    """
    model = rates_of(chip)
    dumps.clear()
    from megattn.estimator.kernel.operands import kernel_operands  # loads JAX

    compiled = _compile(CHIPS[chip].topology, fn, args)
    text = compiled.as_text()
    calls, traced = hlo.kernel_calls(text), kernel_operands(fn, args)
    if not calls or len(calls) != len(traced):
        raise RuntimeError(f"traced {len(traced)} Pallas kernels but compiled {calls}: each must run exactly once")

    kernels = []
    for name, operands in traced:
        # jax 0.7.1 names a call after its scope and not after its kernel, so we fall back on program order.
        call = next((call for call in calls if name in call), calls[0])
        calls.remove(call)
        layouts = hlo.operand_layouts(text, call)
        kernels.append((name, machine.run(dumps.read_schedule(call), operands, layouts, model)))
    return Estimate(model, kernels, hlo.traffic(text) / model.hbm, compiled.memory_analysis().temp_size_in_bytes)


def _compile(topology: str, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    import jax
    from jax.experimental import topologies

    on = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(topology, "tpu").devices[0])
    jax.clear_caches()  # a cached executable writes no dump
    return jax.jit(fn).lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on) for x in args)).compile()
