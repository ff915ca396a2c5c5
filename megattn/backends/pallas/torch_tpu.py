"""One TorchTPU operator that runs every job. TorchTPU lowers it once for each job and shape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from megattn.core.serialization import deserialize


@functools.cache
def operator_for(program_of: Callable[[Any], Any]) -> Any:
    def run_job(job: str, arguments: list[jax.Array | None]) -> list[jax.Array]:
        return list(program_of(deserialize(job))(*arguments))

    return torch.tpu.pallas.jax_op("megattn::pallas_on_torch_tpu", run_job)  # type: ignore[attr-defined]
