"""Starts torch_xla, on the attached TPU or on virtual devices."""

from __future__ import annotations

import os

import torch

from megattn.common.errors import InputError
from megattn.common.imports import require
from megattn.hardware.environment import has_tpu

_MAX_VIRTUAL_DEVICES = 1024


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
