"""Makes this process lay out and compile a step as torch_xla would on the slice itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from megattn.hardware.compiler_flags import use_flags

# torch_xla 2.9 passes these flags to libtpu when it finds a chip. They change the schedule, and so the memory use.
_FLAGS = {
    "xla_tpu_use_enhanced_launch_barrier": "false",
    "xla_latency_hiding_scheduler_rerun": "1",
    "xla_tpu_prefer_async_allgather_to_allreduce": "true",
    "xla_tpu_enable_flash_attention": "false",
}
_V5_FLAGS = {"xla_enable_async_all_gather": "true", "xla_enable_async_collective_permute": "true"}


def use_compiler_flags(chip: str) -> None:
    """Adds torch_xla's compiler flags for `chip` to LIBTPU_INIT_ARGS. Call this before libtpu loads.

    Flags that are already set take precedence, as they do on a real slice.
    """
    use_flags(_FLAGS | (_V5_FLAGS if chip.startswith("v5") else {}))


@contextlib.contextmanager
def placed_like(chips: Sequence[Any]) -> Iterator[None]:
    """Gives the virtual devices the coordinates of the JAX devices `chips`, which HybridMesh uses to order a mesh."""
    attributes = [
        {"name": f"TPU:{number}"} | {key: getattr(chip, key) for key in ("coords", "slice_index") if hasattr(chip, key)}
        for number, chip in enumerate(chips)
    ]
    with (
        mock.patch("torch_xla.runtime.global_runtime_device_attributes", return_value=attributes),
        mock.patch("torch_xla.core.xla_model.xla_device_hw", return_value="TPU"),
    ):
        yield
