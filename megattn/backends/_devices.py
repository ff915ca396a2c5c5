"""What stands behind torch_xla's device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from megattn._offline_env import attached_tpu

_absent_chip: str | None = None


@torch.compiler.assume_constant_result
def tpu_chip() -> str | None:
    """The kind of TPU that XLA tensors are computed on, or None if the device is no TPU."""
    return _absent_chip or _attached_chip()


@contextlib.contextmanager
def lowering_for(chip: str) -> Iterator[None]:
    """Builds XLA graphs as if this chip were attached. They can be exported and compiled, but not run."""
    global _absent_chip
    before, _absent_chip = _absent_chip, chip
    try:
        yield
    finally:
        _absent_chip = before


@functools.cache
def _attached_chip() -> str | None:
    from torch_xla import runtime

    # xla_device_kind() would say, but it fails in SPMD mode.
    return (attached_tpu() or "an unknown TPU") if runtime.device_type() == "TPU" else None
