"""The private names of torch_xla that the back ends need, each with its reason. torch_xla loads on first use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor


@contextlib.contextmanager
def sharing_the_tpu_with_jax() -> Iterator[None]:
    """torch_xla must open the chip before JAX loads, and JAX must not start a multi-slice client of its own."""
    from torch_xla._internal import jax_workarounds

    jax_workarounds.jax_import_guard()
    with jax_workarounds.jax_env_context():
        yield


def export_graph(outputs: Sequence[Tensor]) -> bytes:
    """The pending computation of these tensors as a serialised HloModuleProto. Nothing is compiled or run."""
    import torch_xla

    return bytes(torch_xla._XLAC._get_xla_tensors_hlo_proto(list(outputs)))


def local_device_ids() -> list[int]:
    """This host's devices, numbered as in a Mesh. In SPMD mode the public calls show one virtual device."""
    import torch_xla

    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]


def register_device_module() -> None:
    """`torch.utils.checkpoint` looks for `torch.xla`, which torch_xla does not provide."""
    import torch
    import torch_xla

    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", torch_xla)
