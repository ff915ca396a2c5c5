"""Runs measurements in a separate process.

libtpu reads its flags once per process. A separate process therefore lets the peers have their larger VMEM limit while
our kernel compiles with the default limit. It also lets a caller estimate after it has loaded libtpu, and survive a
compiler that aborts.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from megattn.bench.workloads import Workload
from megattn.common.errors import InputError
from megattn.common.imports import require_installed
from megattn.common.subprocesses import Failure, call_each
from megattn.core.settings import Settings
from megattn.core.tiling import Tiling
from megattn.estimator.kernel import Estimate, rates_of
from megattn.masks import Mask

Setting = dict[str, Any]  # a peer's block sizes and options, as peers.json records them
_PEER_FLAGS = "--xla_tpu_scoped_vmem_limit_kib=65536"


class MeasurementError(InputError):
    """A kernel could not be compiled, estimated or timed. The traceback, if there is one, is in the notes."""


@dataclass(frozen=True)
class Passes:
    """Asks for our kernel to be measured as torch calls it, with settings that the JAX entry point lacks."""

    settings: Settings
    captured: tuple[np.ndarray, ...] = ()
    dtype: str = "bfloat16"
    only: str | None = None  # "forward" or "backward" measures just that pass
    selection: np.ndarray | None = None
    rotary_channels: int = 0  # under `Settings.rotary`


@dataclass(frozen=True)
class Job:
    """One measurement to make: a workload on a chip, by our kernel or by a peer."""

    work: Workload
    chip: str
    timed: bool = False  # True times the attached TPU, and False estimates
    peer: str | None = None  # None measures our own kernel
    setting: Setting | None = None
    tiling: Tiling | None = None
    mask: Mask | None = None
    segment_ids: np.ndarray | None = None
    passes: Passes | None = None
    selection: Any = None  # a `masks.selected` of numpy indices, which narrows a workload without documents
    decodes: bool = False  # True measures only the forward pass of each row's last token
    quick: bool = False  # True prefers Mosaic's layout passes to the TPU compiler


@dataclass(frozen=True)
class Timing:
    ms: float
    temp_bytes: int


def estimate(
    work: Workload,
    chip: str,
    tiling: Tiling | None = None,
    *,
    mask: Mask | None = None,
    segment_ids: np.ndarray | None = None,
) -> Estimate:
    """Estimates our kernel's forward and backward passes on `chip`, with default compiler flags.

    This needs no TPU, and is thread-safe. `mask` and `segment_ids` [B, S] replace the workload's own. A tiling that
    does not compile raises MeasurementError.
    """
    rates_of(chip)
    report = measure(Job(work, chip, tiling=tiling, mask=mask, segment_ids=segment_ids))
    assert isinstance(report, Estimate)
    return report


def measure(job: Job) -> Estimate | Timing:
    if isinstance(result := try_each([job])[0], MeasurementError):
        raise result
    return result


def try_each(jobs: list[Job]) -> list[Estimate | Timing | MeasurementError]:
    """Measures each job, and returns its result or its error. All the jobs must need the same environment."""
    return _in_new_process("measure", [[job] for job in jobs], environment(jobs[0]))


def attached_chip() -> str:
    """Returns JAX's name for the attached TPU. Opening the chip here would lock the measuring processes out of it."""
    if isinstance(kind := _in_new_process("device_kind", [[]], {"JAX_PLATFORMS": "tpu"})[0], MeasurementError):
        raise kind
    return str(kind)


def environment(job: Job) -> dict[str, str]:
    flags = os.environ.get("LIBTPU_INIT_ARGS", "").split() + ([_PEER_FLAGS] if job.peer else [])
    return {"LIBTPU_INIT_ARGS": " ".join(flags), "JAX_PLATFORMS": "tpu" if job.timed else "cpu"}


def _in_new_process(function: str, calls: list[list[Any]], environment: dict[str, str]) -> list[Any]:
    require_installed(
        ("jax",) if environment["JAX_PLATFORMS"] == "cpu" else ("jax", "libtpu"), "measuring a TPU kernel", "xla"
    )
    results = list(call_each(f"megattn.bench.worker:{function}", calls, environment))
    for place, result in enumerate(results):
        if isinstance(result, Failure):
            results[place] = MeasurementError(result.cause[:1000])
            results[place].add_note(result.details)
    return results
