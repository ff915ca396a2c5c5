"""Splits a recorded step over its chips without libtpu.

XLA's partitioner is the same for every device, so JAX's CPU compiler can run it. That compiler cannot finish a TPU's
program. It works in a process of its own, which ends as soon as the partitioned program has been dumped.
"""

from __future__ import annotations

import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from megattn.estimator.step.compiler import spmd_job

_LAST_PASS = "cse_barrier_expander"  # It follows the simplifications, and removes the barriers of recomputation.
# These would rewrite the program for a CPU, which has neither bfloat16 arithmetic nor the TPU's operations.
_SKIPPED = (
    "dot-library-passes,dot_decomposer,batch-dot-simplification,all_to_all_decomposer,all-reduce-promotion,"
    "float-normalization-bf16,logistic-expander,tree_reduction_rewriter,reduce-window-rewriter,gather_expander,"
    "gather_simplifier,scatter_simplifier,scatter_expander"
)


def partition(graph: bytes, chips: int, donated: Mapping[int, str]) -> str:
    """Returns one chip's simplified but unfused program. The arguments are as for `compile_graph`."""
    with tempfile.TemporaryDirectory(prefix="megattn-check-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((graph, chips, donated)))
        command, environment = [sys.executable, "-m", __name__, name], {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as child,
        ):
            try:
                while child.poll() is None and not any(folder.glob(f"*after_{_LAST_PASS}*")):
                    time.sleep(0.05)
            finally:
                child.kill()
        if not any(folder.glob(f"*after_{_LAST_PASS}*")):
            raise RuntimeError(f"XLA could not partition the step: {(folder / 'log').read_text()[-2000:]}")
        return next(folder.glob(f"*before_{_LAST_PASS}*")).read_text()


def _main(folder: Path) -> None:
    import jax

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The compiler may abort before it is stopped.
    graph, chips, donated = pickle.loads((folder / "job").read_bytes())
    jax.config.update("jax_num_cpu_devices", chips)
    module, devices, options = spmd_job(graph, jax.devices(), donated)
    debug = options.executable_build_options.debug_options
    debug.xla_dump_to, debug.xla_dump_hlo_pass_re, debug.xla_dump_hlo_as_text = str(folder), _LAST_PASS, True
    debug.xla_disable_hlo_passes = _SKIPPED
    devices[0].client.compile_and_load(module, devices, options)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
