"""Chooses the run's device, and prepares the process for it."""

from __future__ import annotations

import importlib
import os

import torch

from megattn._errors import InputError, missing_extra
from megattn._offline_env import has_tpu, use_offline_tpu
from megattn.training.runtime import Runtime
from megattn.training.schema import RunConfig

_MAX_VIRTUAL_DEVICES = 1024


def start_runtime(config: RunConfig) -> Runtime:
    if (processes := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise InputError(f"WORLD_SIZE is {processes}, but torchrun is not supported yet: start one process")
    use_offline_tpu()
    present = {"xla": has_tpu(), "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    device = next(filter(present.__getitem__, present)) if config.device == "auto" else config.device
    if device == "xla":
        return _start_xla(config)
    if not present[device]:
        raise InputError(f"device is {device}, but torch {torch.__version__} finds no such device: use device=auto")
    if config.mesh.size > 1:
        raise InputError(
            f"the mesh has {config.mesh.size} devices, but device {device} is a single one: set device=xla, "
            "which makes virtual devices when there is no TPU"
        )
    if any(layer.backend == "pallas" for layer in config.model.layers()):
        if device != "cpu":
            raise InputError(f"backend pallas runs on device xla or cpu, not {device}: use backend auto")
        _require("jax", "backend pallas", "xla")
    return Runtime(torch.device(device), config)


def _start_xla(config: RunConfig) -> Runtime:
    if os.environ.setdefault("PJRT_DEVICE", "TPU" if has_tpu() else "CPU") == "CPU":
        if config.mesh.size > _MAX_VIRTUAL_DEVICES:
            raise InputError(f"the mesh has {config.mesh.size} devices; at most {_MAX_VIRTUAL_DEVICES} can be virtual")
        os.environ["CPU_NUM_DEVICES"] = str(config.mesh.size)
    _require("torch_xla", "device xla", "tpu" if has_tpu() else "xla")
    from megattn.training.xla_runtime import XlaRuntime

    return XlaRuntime(config)


def _require(module: str, feature: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(feature, extra, error) from None
