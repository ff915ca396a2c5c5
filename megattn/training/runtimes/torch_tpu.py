"""Starts a run on TorchTPU's device. Like a GPU, the device runs eagerly, with one process for each chip."""

from __future__ import annotations

import os

import torch

from megattn.common.errors import InputError
from megattn.common.imports import installed, require_installed
from megattn.hardware.compiler_flags import VARIABLE, flags_for, spelled
from megattn.hardware.environment import has_tpu
from megattn.training.runtimes.base import Runtime, refuse_scan_layers
from megattn.training.runtimes.compile_cache import keep_compiled_programs
from megattn.training.schema import RunConfig

_KIND = "tpu"  # torch knows this name only once TorchTPU has found a chip
_LAUNCH_SETTINGS = ("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")  # every rank needs the same values


def is_present() -> bool:
    return has_tpu() and installed("torch_tpu")


def start(config: RunConfig, ranks: int) -> Runtime:
    require_installed(("torch_tpu", "jax"), "device tpu", "torch-tpu")
    if not has_tpu():
        raise InputError("device is tpu, but this machine has no TPU: use device=auto")
    refuse_scan_layers(config, "tpu")
    if config.train.compiler_flags:  # TorchTPU loads with torch, before any config is read.
        flags = " ".join(spelled(flags_for(None, config.train.compiler_flags)))
        raise InputError(f'train.compiler_flags is for torch_xla: with TorchTPU, export {VARIABLE}="{flags}" instead')
    keep_compiled_programs(config, "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT")
    if config.train.precision == "float32":
        torch.set_float32_matmul_precision("highest")  # TorchTPU's default rounds to bfloat16.
    if ranks > 1:
        return _start_ranks(config)
    if config.mesh.size > 1:
        raise InputError(f"the mesh has {config.mesh.size} chips: with TorchTPU, start a rank for each with torchrun")
    return Runtime(torch.device(_KIND), config)


def _start_ranks(config: RunConfig) -> Runtime:
    if missing := [name for name in _LAUNCH_SETTINGS if name not in os.environ]:
        raise InputError(
            f"TorchTPU's ranks need {' and '.join(missing)}: before torchrun, "
            'run `set -a && eval "$(python -m torch.tpu.distributed)" && set +a`'
        )
    from megattn.training.runtimes.ranks import RanksRuntime

    return RanksRuntime(_KIND, config)
