"""Starts a run on TorchTPU's device. Like a GPU, the device runs eagerly, with one process for each chip."""

from __future__ import annotations

import os

import torch

from megattn.common.cache_folder import cache_folder, make_private, remove_unused
from megattn.common.errors import InputError
from megattn.common.imports import installed, require_installed
from megattn.hardware.compiler_flags import VARIABLE, flags_for, spelled
from megattn.hardware.environment import has_tpu
from megattn.training.runtimes.base import Runtime, refuse_scan_layers
from megattn.training.schema import RunConfig
from megattn.training.writing import writing

_KIND = "tpu"  # torch knows this name only once TorchTPU has found a chip
_COMPILE_CACHE = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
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
    _keep_compiled_programs(config)
    if config.train.precision == "float32":
        torch.set_float32_matmul_precision("highest")  # TorchTPU's default rounds to bfloat16.
    if ranks > 1:
        return _start_ranks(config)
    if config.mesh.size > 1:
        raise InputError(f"the mesh has {config.mesh.size} chips: with TorchTPU, start a rank for each with torchrun")
    return Runtime(torch.device(_KIND), config)


def _keep_compiled_programs(config: RunConfig) -> None:
    """Names a folder for TorchTPU's programs, unless the user has, so that a resumed run need not compile them again.

    torch_xla gets none: release 2.9 writes its programs, but cannot load them on a TPU (pytorch/xla#9094).
    """
    if _COMPILE_CACHE not in os.environ:
        folder = cache_folder() / "compiled" / config.train.precision
        with writing(folder, "$MEGATTN_CACHE"):
            make_private(folder.parent)
            folder.mkdir(exist_ok=True)
        remove_unused(folder.parent)
        os.environ[_COMPILE_CACHE] = str(folder)


def _start_ranks(config: RunConfig) -> Runtime:
    if missing := [name for name in _LAUNCH_SETTINGS if name not in os.environ]:
        raise InputError(
            f"TorchTPU's ranks need {' and '.join(missing)}: before torchrun, "
            'run `set -a && eval "$(python -m torch.tpu.distributed)" && set +a`'
        )
    from megattn.training.runtimes.ranks import RanksRuntime

    return RanksRuntime(_KIND, config)
