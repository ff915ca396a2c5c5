"""Chooses the run's device, and prepares the process for it."""

from __future__ import annotations

import importlib
import os

import torch

from megattn._errors import InputError, missing_extra
from megattn._offline_env import has_tpu, use_offline_tpu
from megattn.training.runtimes import torch_tpu
from megattn.training.runtimes.base import Runtime
from megattn.training.schema import RunConfig

_MAX_VIRTUAL_DEVICES = 1024


def start_runtime(config: RunConfig) -> Runtime:
    use_offline_tpu()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if config.device == "tpu" or (config.device == "auto" and torch_tpu.is_present()):
        return torch_tpu.start(config, ranks)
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


def prepare_xla(devices: int, feature: str = "device xla") -> None:
    """Loads torch_xla. Where it has no TPU to use, it gets this many virtual devices."""
    if os.environ.setdefault("PJRT_DEVICE", "TPU" if has_tpu() else "CPU") == "CPU":
        if devices > _MAX_VIRTUAL_DEVICES:
            raise InputError(f"the mesh has {devices} devices; at most {_MAX_VIRTUAL_DEVICES} can be virtual")
        os.environ["CPU_NUM_DEVICES"] = str(devices)
        if devices > 127:  # autograd keeps a thread for each local device, and counts them in an int8
            torch.autograd.set_multithreading_enabled(False)
    _require("torch_xla", feature, "tpu" if has_tpu() else "xla")


def _start_xla(config: RunConfig) -> Runtime:
    prepare_xla(config.mesh.size)
    from megattn.training.runtimes.xla import XlaRuntime

    return XlaRuntime(config)


def _check_without_xla(config: RunConfig, device: str) -> None:
    if config.model.scan_layers:
        raise InputError(f"model.scan_layers needs device xla, not {device}: set it to false")
    if any(layer.backend == "pallas" for layer in config.model.pattern()):
        if device != "cpu":
            raise InputError(f"backend pallas runs on device xla or cpu, not {device}: use backend auto")
        _require("jax", "backend pallas", "xla")
    if any(layer.tiling and layer.backend != "pallas" for layer in config.model.pattern()):
        raise InputError("model.attention.tiling sets the Pallas kernel's tiles: use backend pallas, or tiling=null")


def _require(module: str, feature: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(feature, extra, error) from None
