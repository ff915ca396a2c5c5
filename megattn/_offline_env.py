"""Lets libtpu load as a compiler on a machine that has no TPU."""

from __future__ import annotations

import os
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
# Google's other PCI devices on a cloud machine: storage (class 0x01), network (0x02) and display (0x03).
_NOT_ACCELERATORS = ("0x01", "0x02", "0x03")
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",  # without it libtpu asks the cloud's metadata server for the topology
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # processes that only compile hold no chip
}


def has_tpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether a TPU is attached, found without loading libtpu."""
    return any(
        vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
        and not vendor.with_name("class").read_text().startswith(_NOT_ACCELERATORS)
        for vendor in pci_devices.glob("*/vendor")
    )


def use_offline_tpu() -> None:
    """Call before libtpu loads. Changes nothing on a machine with a TPU, and no variable that is already set."""
    if not has_tpu():
        for name, value in _OFFLINE.items():
            os.environ.setdefault(name, value)
