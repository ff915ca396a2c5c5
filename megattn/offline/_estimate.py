"""Compiles a function for an absent TPU, and adds up its kernels and the XLA ops around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from megattn.offline import _dumps, _hlo, _machine
from megattn.offline._chips import Chip, chip_named
from megattn.offline._report import Report


def estimate(chip: str, fn: Callable[..., Any], *args: Any) -> Report:
    """Pass a ShapeDtypeStruct for data, and a real array for whatever steers the kernels, such as segment ids.

    What cannot be estimated raises: XLA loops, large matmuls outside a kernel, and branches on vector data.
    """
    model = chip_named(chip)
    _dumps.clear()
    from megattn.offline._operands import kernel_operands  # loads JAX

    compiled = _compile(model, fn, args)
    hlo = compiled.as_text()
    calls, traced = _hlo.kernel_calls(hlo), kernel_operands(fn, args)
    if not calls or len(calls) != len(traced):
        raise RuntimeError(f"traced {len(traced)} Pallas kernels but compiled {calls}: each must run exactly once")

    kernels = []
    for name, operands in traced:
        # jax 0.7.1 names a call after its scope, not its kernel: fall back on program order.
        call = next((call for call in calls if name in call), calls[0])
        calls.remove(call)
        layouts = _hlo.operand_layouts(hlo, call)
        kernels.append((name, _machine.run(_dumps.read_schedule(call), operands, layouts, model)))
    return Report(model, kernels, _hlo.traffic(hlo) / model.hbm, compiled.memory_analysis().temp_size_in_bytes)


def _compile(chip: Chip, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    import jax
    from jax.experimental import topologies

    on = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(chip.topology, "tpu").devices[0])
    jax.clear_caches()  # a cached executable writes no dump
    return jax.jit(fn).lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on) for x in args)).compile()
