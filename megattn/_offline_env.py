"""Finds an attached TPU, and lets libtpu load as a compiler on a machine that has none."""

from __future__ import annotations

import os
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_MODELS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}
# Google's other PCI devices on a cloud machine: storage, network, display, bridges and system peripherals.
_NOT_ACCELERATORS = ("0x01", "0x02", "0x03", "0x06", "0x08")
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",  # without it libtpu asks the cloud's metadata server for the topology
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # processes that only compile hold no chip
}


def attached_tpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """The generation of this machine's TPU, found without loading libtpu or using the network."""
    for device in pci_devices.glob("*"):
        vendor, kind, model = ((device / name).read_text().strip() for name in ("vendor", "class", "device"))
        if vendor == _GOOGLE_PCI_VENDOR and (model in _TPU_MODELS or not kind.startswith(_NOT_ACCELERATORS)):
            return _TPU_MODELS.get(model, f"PCI device {model}")
    return None


def has_tpu() -> bool:
    return attached_tpu() is not None


def use_offline_tpu() -> None:
    """Call before libtpu loads. Changes nothing on a machine with a TPU, and no variable that is already set."""
    if not has_tpu():
        for name, value in _OFFLINE.items():
            os.environ.setdefault(name, value)
