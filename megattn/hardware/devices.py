"""Lists and starts this machine's devices, says which TPU chip is behind one, and sets its precision."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from megattn.common.errors import InputError
from megattn.common.imports import require
from megattn.hardware import versions, xla_compat
from megattn.hardware.environment import attached_tpu, has_tpu

_absent_chip: str | None = None
_MAX_VIRTUAL_DEVICES = 1024


@torch.compiler.assume_constant_result
def tpu_chip(device_type: str) -> str | None:
    """Returns the TPU generation behind torch_xla's "xla" or TorchTPU's "tpu" device, or None if it is no TPU."""
    return (_absent_chip or _attached_chip(device_type)) if device_type in ("xla", "tpu") else None


def is_accelerator(device_type: str) -> bool:
    """Says whether a GPU or an attached TPU is behind the device."""
    return _attached_chip(device_type) is not None if device_type in ("xla", "tpu") else device_type in ("cuda", "mps")


def is_only_lowering() -> bool:
    """Says whether graphs are being built for a chip that is absent, so that nothing can be run."""
    return _absent_chip is not None


@contextlib.contextmanager
def lowering_for(chip: str) -> Iterator[None]:
    """Builds XLA graphs as if `chip` were attached. The graphs can be exported and compiled, but not run."""
    global _absent_chip
    before, _absent_chip = _absent_chip, chip
    try:
        yield
    finally:
        _absent_chip = before


@functools.cache
def _attached_chip(device_type: str) -> str | None:
    if device_type == "xla":
        from torch_xla import runtime

        if runtime.device_type() != "TPU":
            return None
    return attached_tpu() or "an unknown TPU"  # xla_device_kind() would name the chip, but fails in SPMD mode


def prepare_xla(devices: int | None = None, feature: str = "device xla", *, virtual: bool = False) -> None:
    """Tells torch_xla which devices to use, and imports it.

    Args:
        devices: How many virtual CPU devices to make where no TPU is used. None leaves that to torch_xla.
        feature: The feature that needs torch_xla. The error names it if torch_xla is not installed.
        virtual: Use virtual devices even if there is a TPU, or if the user's PJRT_DEVICE names one.
    """
    if virtual:
        os.environ["PJRT_DEVICE"] = "CPU"
    if os.environ.setdefault("PJRT_DEVICE", "TPU" if has_tpu() else "CPU") == "CPU" and devices is not None:
        if devices > _MAX_VIRTUAL_DEVICES:
            raise InputError(f"the mesh has {devices} devices; at most {_MAX_VIRTUAL_DEVICES} can be virtual")
        os.environ["CPU_NUM_DEVICES"] = str(devices)
        if devices > 127:  # autograd keeps a thread for each local device, and counts them in an int8
            torch.autograd.set_multithreading_enabled(False)
    require("torch_xla", feature, "tpu" if has_tpu() else "xla")


@contextlib.contextmanager
def full_float32(device_types: Collection[str]) -> Iterator[None]:
    """Results must reach the host inside the context, through `to_host`."""
    with contextlib.ExitStack() as stack:
        if "xla" in device_types:
            stack.callback(xla_compat.set_matmul_precision, xla_compat.set_matmul_precision("highest"))
        if "tpu" in device_types:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def to_host(x: Tensor) -> Tensor:
    """torch_xla finds a compiled graph again whatever the precision is now, so a barrier sets this graph apart."""
    if x.device.type == "xla":
        x = x.clone()
        xla_compat.keep_recomputed(x)
    return x.cpu()


def devices_present(found: versions.Versions, chip: str | None) -> dict[str, str]:
    """Describes each device, under torch's name for it and with the best first."""
    present = {}
    if chip is not None and "torch-tpu" in found:
        present["tpu"] = f"TPU {chip}, through TorchTPU"
    if chip is not None and "torch_xla" in found and os.environ.get("PJRT_DEVICE", "TPU") == "TPU":
        present["xla"] = f"TPU {chip}, through torch_xla"
    if torch.cuda.is_available():
        present["cuda"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    if torch.mps.is_available():
        present["mps"] = "Apple GPU"
    present["cpu"] = f"{platform.machine()}, {os.cpu_count()} cores"
    if "torch_xla" in found:
        present.setdefault("xla", "a virtual device on the CPU" + (", as PJRT_DEVICE asks" if chip else ""))
    return present


def choose_device(name: str, present: dict[str, str]) -> str:
    if name != "auto" and name not in present:
        raise InputError(f"--device is {name}, but the devices here are {', '.join(present)}")
    return next(iter(present)) if name == "auto" else name


def start_device(name: str) -> torch.device:
    if name == "xla":
        prepare_xla()
        sys.modules["torch_xla"].device()  # the device must exist before the reference runs a backward pass
    return torch.device(name)
