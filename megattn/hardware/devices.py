"""Finds out which TPU chip, if any, is behind a torch device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from megattn.hardware.environment import attached_tpu

_absent_chip: str | None = None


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
