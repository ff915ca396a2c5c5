"""Every job as one TorchTPU operator. TorchTPU lowers it once for each job and shape."""

from __future__ import annotations

import jax
import torch

from megattn.backends.pallas.job import read_job


def _run_job(job: str, arguments: list[jax.Array | None]) -> list[jax.Array]:
    return list(read_job(job).program()(*arguments))


run_job = torch.tpu.pallas.jax_op("megattn::pallas_on_torch_tpu", _run_job)  # type: ignore[attr-defined]
