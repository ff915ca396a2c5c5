"""Chooses the run's device, and prepares the process for it."""

from __future__ import annotations

import os

import torch

from megattn.backends import check_backend
from megattn.common.errors import InputError
from megattn.common.imports import require
from megattn.hardware.compiler_flags import flags_for, use_flags
from megattn.hardware.environment import attached_tpu, has_tpu, use_offline_tpu
from megattn.hardware.pjrt import prepare_xla
from megattn.training.runtimes import torch_tpu
from megattn.training.runtimes.base import Runtime, refuse_scan_layers
from megattn.training.schema import RunConfig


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
