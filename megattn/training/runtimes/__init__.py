"""Chooses the run's device, and prepares the process for it."""

from __future__ import annotations

import os

import torch

from megattn.backends import check_backend
from megattn.common.cache_folder import cache_folder, make_private, remove_unused
from megattn.common.errors import InputError, writing
from megattn.common.imports import installed, require, require_installed
from megattn.config.schema import RunConfig
from megattn.hardware.compiler_flags import VARIABLE, flags_for, spelled, use_flags
from megattn.hardware.devices import prepare_xla
from megattn.hardware.environment import attached_tpu, has_tpu, use_offline_tpu
from megattn.training.runtimes.base import Runtime, refuse_scan_layers

_KIND = "tpu"  # torch knows this name only once TorchTPU has found a chip
_COMPILE_CACHE = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
_LAUNCH_SETTINGS = ("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")  # every rank needs the same values


def start_runtime(config: RunConfig) -> Runtime:
    use_offline_tpu()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if config.device == "tpu" or (config.device == "auto" and _has_torch_tpu()):
        return _start_torch_tpu(config, ranks)
    present = {"xla": has_tpu(), "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if config.device == "auto":
        device = next(name for name, found in present.items() if found and not (name == "mps" and ranks > 1))
    else:
        device = config.device
    if ranks > 1 and device not in ("cpu", "cuda"):
        raise InputError(f"torchrun trains on device cpu or cuda, not {device}: start one plain process on each host")
    if device == "xla":
        return _start_xla(config)
    if not present[device]:
        raise InputError(f"device is {device}, but torch {torch.__version__} finds no such device: use device=auto")
    _check_without_xla(config, device)
    if ranks > 1:
        from megattn.training.runtimes.ranks import RanksRuntime

        return RanksRuntime(device, config)
    if config.mesh.size > 1:
        raise InputError(
            f"the mesh has {config.mesh.size} devices, but device {device} is a single one: start that many ranks "
            "with torchrun, or set device=xla, which makes virtual devices when there is no TPU"
        )
    return Runtime(torch.device(device), config)


def _start_xla(config: RunConfig) -> Runtime:
    if has_tpu() and os.environ.get("PJRT_DEVICE", "TPU") == "TPU":
        use_flags(flags_for(attached_tpu(), config.train.compiler_flags))
    prepare_xla(config.mesh.size)
    from megattn.training.runtimes.xla import XlaRuntime

    return XlaRuntime(config)


def _check_without_xla(config: RunConfig, device: str) -> None:
    refuse_scan_layers(config, device)
    if any(layer.backend == "pallas" for layer in config.model.pattern()):
        if device != "cpu":
            raise InputError(f"backend pallas runs on device xla or cpu, not {device}: use backend auto")
        require("jax", "backend pallas", "xla")
    for layer in config.model.pattern():
        try:  # Without XLA, `auto` never takes pallas.
            check_backend("blockwise" if layer.backend == "auto" else layer.backend, layer.tiling)
        except ValueError as error:
            raise InputError(f"model.attention.{error}") from None


def _has_torch_tpu() -> bool:
    return has_tpu() and installed("torch_tpu")


def _start_torch_tpu(config: RunConfig, ranks: int) -> Runtime:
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
