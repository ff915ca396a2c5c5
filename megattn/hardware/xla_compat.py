"""Wraps the private torch_xla APIs that megattn needs, with the reason for each. torch_xla loads on first use."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


@contextlib.contextmanager
def sharing_the_tpu_with_jax() -> Iterator[None]:
    """Lets JAX run in a process whose TPU belongs to torch_xla.

    torch_xla must open the chip before JAX loads, and JAX must not start a multi-slice client of its own.
    """
    from torch_xla._internal import jax_workarounds

    jax_workarounds.jax_import_guard()
    with jax_workarounds.jax_env_context():
        yield


def export_graph(outputs: Sequence[Tensor]) -> bytes:
    """Returns the pending computation of `outputs` as a serialized HloModuleProto. Nothing is compiled or run."""
    import torch_xla

    return bytes(torch_xla._XLAC._get_xla_tensors_hlo_proto(list(outputs)))


def export_with_inputs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[bytes, list[int]]:
    """Returns the graph as `export_graph` does, and the position of each of `inputs` among the graph's parameters."""
    import torch_xla

    context = torch_xla._XLAC.lowering.LoweringContext("step")
    context.build(list(outputs))
    return bytes(context.hlo()), [context.tensor_parameter_id(x) for x in inputs]


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Computes these tensors, and no others, as one program. Returns them on the host, as no public call does."""
    import torch_xla

    return list(torch_xla._XLAC._xla_get_cpu_tensors(list(tensors)))


@contextlib.contextmanager
def lazy_and_free_to_run() -> Iterator[None]:
    """Suspends eager mode, and the ban on running anything inside `torch_xla.compile(full_graph=True)`."""
    import torch_xla

    native = torch_xla._XLAC
    is_eager, may_run = native._get_use_eager_mode(), native._get_allow_execution()
    native._set_use_eager_mode(False)
    native._set_allow_execution(True)
    try:
        yield
    finally:
        native._set_use_eager_mode(is_eager)
        native._set_allow_execution(may_run)


def sharding_of(x: Tensor) -> str:
    """Returns the sharding of `x` in HLO's notation, which no public torch_xla call provides."""
    import torch_xla

    return str(torch_xla._XLAC._get_xla_sharding_spec(x) or "{replicated}")


def local_device_ids() -> list[int]:
    """Returns the ids of this host's devices, numbered as in a Mesh.

    In SPMD mode, the public calls show only one virtual device.
    """
    import torch_xla

    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]


def from_local_shards(shards: Sequence[Tensor], sharding: object, shape: Sequence[int]) -> Tensor:
    """Builds a sharded tensor from one CPU tensor for each of `local_device_ids`. Public calls need all of it."""
    import torch_xla

    whole: Tensor = torch_xla._XLAC._global_tensor_from_cpu_shards(list(shards), sharding, list(shape))
    return whole


def hosts_in_slice() -> int:
    """The public calls count the hosts of all slices."""
    from torch_xla._internal import tpu

    return len(tpu.get_worker_ips())


def address_of_first_process(own_name: str) -> str:
    """Returns the IP address of process 0. All hosts must call this, and they exchange theirs through the chips."""
    from torch_xla._internal import tpu

    return str(tpu._spmd_find_master_ip(own_name))


def set_matmul_precision(precision: str) -> str:
    """Sets the precision of float32 matmuls, and returns the earlier one. The public call logs a warning each time."""
    import torch_xla

    before = str(torch_xla._XLAC._xla_get_mat_mul_precision())
    torch_xla._XLAC._xla_set_mat_mul_precision(precision)
    return before


@contextlib.contextmanager
def scan_without_flax() -> Iterator[None]:
    """Lets the backward pass of torch_xla's scan run without flax, for a caller that shards its own gradients.

    scan shards each gradient like its tensor through `call_jax`, which needs flax although torch_xla does not declare
    that dependency. This context skips that step.
    """
    from torch_xla.experimental import scan

    original, scan.shard_as = scan.shard_as, lambda tensors, gradients: (tensors, gradients)
    try:
        yield
    finally:
        scan.shard_as = original


def ops_on_the_host() -> list[str]:
    """Returns the operators that torch_xla has run on the CPU so far, apart from reading a number."""
    from torch_xla.debug import metrics

    return sorted(set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"})


def allow_checkpointing() -> None:
    """Lets `torch.utils.checkpoint` run on XLA tensors, and repeat their random numbers when it recomputes.

    It asks the module `torch.xla` for the generator's state, and torch_xla registers no such module.
    """
    if hasattr(torch, "xla"):
        return
    import torch_xla
    import torch_xla.core.xla_model as xm

    # A process has one XLA device, even in SPMD mode, so the device arguments mean nothing.
    module = types.ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        device_count=torch_xla.device_count,
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    torch._register_device_module("xla", module)


def keep_recomputed(x: object) -> None:
    """Stops XLA from merging what is recomputed from `x` with the forward pass, which would keep all its memory."""
    if isinstance(x, Tensor) and x.device.type == "xla":
        import torch_xla.core.xla_model as xm

        xm.optimization_barrier_([x])
