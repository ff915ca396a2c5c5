"""Lists the devices of this machine, and starts one."""

from __future__ import annotations

import os
import platform
import sys

import torch

from megattn.common.errors import InputError
from megattn.hardware import versions
from megattn.hardware.pjrt import prepare_xla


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
