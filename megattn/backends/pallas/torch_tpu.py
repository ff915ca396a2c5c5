"""One TorchTPU operator that runs every job. TorchTPU lowers it once for each job and shape."""

from __future__ import annotations

import jax
import torch

from megattn.backends.pallas.bridges import program_of
from megattn.core.serialization import deserialize


def _run_job(job: str, arguments: list[jax.Array | None]) -> list[jax.Array]:
    return list(program_of(deserialize(job))(*arguments))


run_job = torch.tpu.pallas.jax_op("megattn::pallas_on_torch_tpu", _run_job)  # type: ignore[attr-defined]
