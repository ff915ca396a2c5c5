"""Makes libtpu dump each kernel's schedule into a folder, and reads the schedules back."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

from megattn.hardware.environment import only_compile

# We read this compiler pass because a bundle's address in it is the cycle in which the bundle issues. The later
# `final_bundles` pass no longer shows the stall cycles.
_PASS = "packed-bundles-post-ra"
_LONGEST_NAME = 100  # longer kernel names are truncated in the dumps' file names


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
