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


def export_with_inputs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[bytes, list[int]]:
    """Like `export_graph`, and also finds each of `inputs` among the computation's parameters."""
    import torch_xla

    context = torch_xla._XLAC.lowering.LoweringContext("step")
    context.build(list(outputs))
    return bytes(context.hlo()), [context.tensor_parameter_id(x) for x in inputs]


def sharding_of(x: Tensor) -> str:
    """In HLO's notation, which no public call gives."""
    import torch_xla

    return str(torch_xla._XLAC._get_xla_sharding_spec(x) or "{replicated}")


def local_device_ids() -> list[int]:
    """This host's devices, numbered as in a Mesh. In SPMD mode the public calls show one virtual device."""
    import torch_xla

    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]


@contextlib.contextmanager
def scan_without_flax() -> Iterator[None]:
    """scan's backward pass shards each gradient like its tensor by `call_jax`, which needs the undeclared flax.

    This skips that, for a caller that annotates its gradients itself.
    """
    from torch_xla.experimental import scan

    original, scan.shard_as = scan.shard_as, lambda tensors, gradients: (tensors, gradients)
    try:
        yield
    finally:
        scan.shard_as = original
