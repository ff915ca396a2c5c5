"""Makes a TPU multiply float32 matrices in full. By default it rounds their entries to bfloat16."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from megattn.hardware import xla_compat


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
