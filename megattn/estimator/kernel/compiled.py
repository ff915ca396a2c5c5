"""The front end that compiles a function with libtpu, and reads the schedules that it dumps."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megattn.estimator.hlo import Program
from megattn.estimator.kernel import hlo, schedule
from megattn.estimator.kernel.report import Estimate
from megattn.hardware.chips import Chip
from megattn.hardware.environment import only_compile

# We read this compiler pass because a bundle's address in it is the cycle in which the bundle issues. The later
# `final_bundles` pass no longer shows the stall cycles.
_PASS = "packed-bundles-post-ra"
_LONGEST_NAME = 100  # longer kernel names are truncated in the dumps' file names


def estimate(chip: Chip, fn: Callable[..., Any], args: Sequence[Any]) -> Estimate:
    model = chip.rates
    assert model is not None
    clear()
    from megattn.estimator.kernel.operands import Trace  # loads JAX

    compiled = _compile(chip.topology, fn, args)
    text = compiled.as_text()
    layouts_of = hlo.kernel_layouts(program := Program(text))
    calls, traced = list(layouts_of), Trace(fn, args).kernels
    if not calls or len(calls) != len(traced):
        raise RuntimeError(f"traced {len(traced)} Pallas kernels but compiled {calls}: each must run exactly once")

    kernels = []
    for name, operands, _ in traced:
        # jax 0.7.1 names a call after its scope and not after its kernel, so we fall back on program order.
        call = next((call for call in calls if name in call), calls[0])
        calls.remove(call)
        layouts = layouts_of[call]
        kernels.append((name, schedule.run(read_schedule(call), operands, layouts, model)))
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Estimate(model, kernels, hlo.traffic(program) / model.hbm, temporary, "compiler")


def _compile(topology: str, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    import jax
    from jax.experimental import topologies

    on = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(topology, "tpu").devices[0])
    jax.clear_caches()  # a cached executable writes no dump
    return jax.jit(fn).lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on) for x in args)).compile()


@functools.cache
def prepare() -> Path:
    """Sets this process up to compile only, with JAX on the CPU, and returns the folder for libtpu's dumps.

    libtpu reads its flags once, so this must run before anything loads libtpu. The first call of `estimate` runs it.
    """
    folder = Path(tempfile.mkdtemp(prefix="megattn-llo-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    only_compile()
    others = [flag for flag in os.environ.get("LIBTPU_INIT_ARGS", "").split() if not flag.startswith("--xla_jf_dump")]
    ours = [f"--xla_jf_dump_to={folder}", "--xla_jf_dump_llo_text=true", f"--xla_jf_dump_llo_pass_label_regex={_PASS}"]
    os.environ["LIBTPU_INIT_ARGS"] = " ".join(ours + others)

    import jax

    jax.config.update("jax_platforms", "cpu")
    return folder


def clear() -> None:
    for old in prepare().iterdir():
        old.unlink()


def read_schedule(call: str) -> str:
    """Returns the dumped schedule of the custom call that is named `call` in the HLO."""
    stem = call + "-" if len(call) < _LONGEST_NAME else call[:_LONGEST_NAME]
    paths = list(prepare().glob(f"*[0-9]-{stem}*[0-9]-{_PASS}.txt"))
    if len(paths) != 1:
        raise RuntimeError(
            f"libtpu wrote {len(paths)} schedules for kernel {call}, not one: "
            "call megattn.estimator.kernel.prepare() before anything loads libtpu, or estimate in a new process"
        )
    return paths[0].read_text()
