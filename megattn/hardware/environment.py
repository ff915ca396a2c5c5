"""Finds an attached TPU, and sets the variables that let libtpu load as a compiler on a machine that has none."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from megattn.common.scoped import SharedContext
from megattn.hardware.chips import NAMES_BY_PCI_ID

_GOOGLE_PCI_VENDOR = "0x1ae0"
# These PCI classes cover Google's other devices on a cloud machine: storage, network, display, bridges, peripherals.
_NOT_ACCELERATORS = ("0x01", "0x02", "0x03", "0x06", "0x08")
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",  # without this, libtpu asks the cloud's metadata server for the topology
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # a process that only compiles holds no chip, so several may run at once
}


def attached_tpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """Returns the generation of this machine's TPU, without loading libtpu or using the network."""
    for device in pci_devices.glob("*"):
        vendor, kind, model = ((device / name).read_text().strip() for name in ("vendor", "class", "device"))
        if vendor == _GOOGLE_PCI_VENDOR and (model in NAMES_BY_PCI_ID or not kind.startswith(_NOT_ACCELERATORS)):
            return NAMES_BY_PCI_ID.get(model, f"PCI device {model}")
    return None


@functools.cache
def has_tpu() -> bool:
    return attached_tpu() is not None


def use_offline_tpu() -> list[str]:
    """Sets the environment variables that let libtpu load without a TPU, and returns the names that it set.

    The change affects the whole process, so a command calls this before libtpu loads. Nothing changes on a machine with
    a TPU, and a variable that is already set is left alone.
    """
    unset = [] if has_tpu() else [name for name in _OFFLINE if name not in os.environ]
    os.environ.update({name: _OFFLINE[name] for name in unset})
    return unset


def only_compile() -> None:
    """Keeps this process off the chips even on a machine that has some, where a run may be using them."""
    os.environ.update(_OFFLINE | {"JAX_PLATFORMS": "cpu"} if has_tpu() else {})
    use_offline_tpu()


@contextlib.contextmanager
def _offline_for_a_while() -> Iterator[None]:
    names = use_offline_tpu()
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)


# Library code enters this context around anything that may start JAX, because JAX loads libtpu if it is installed.
offline_tpu = SharedContext(_offline_for_a_while)
