"""The private names of JAX that lowering needs, each with its reason."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import cloud_tpu_init, config, xla_bridge
from jax._src import mesh as mesh_lib
from jax._src.lib import tpu, xla_client
from jax._src.lib.mlir import ir
from jax.interpreters import mlir

from megattn.common.scoped import SharedContext
from megattn.hardware import environment
from megattn.hardware.chips import Chip

# Scoped switches. JAX has no public one for Shardy, and has moved its public one for x64 between releases.
use_shardy = config.use_shardy_partitioner
use_x64 = config.enable_x64


@contextlib.contextmanager
def _forward_compatible() -> Iterator[None]:
    platforms = xla_bridge.FORCE_FORWARD_COMPAT_LOWERING_PLATFORMS if jax.__version_info__ < (0, 8) else {"tpu"}
    added = {"tpu"} - platforms
    platforms |= added
    on_vm, cloud_tpu_init.running_in_cloud_tpu_vm = cloud_tpu_init.running_in_cloud_tpu_vm, False
    try:
        yield
    finally:
        platforms -= added
        cloud_tpu_init.running_in_cloud_tpu_vm = on_vm


# Makes JAX emit the older version of Mosaic's IR. jax 0.7.1 emits version 8, but libtpu 0.0.21, which torch_xla 2.9
# pins beside it, accepts only version 7. On a TPU VM, jax 0.7.1 also reads libtpu's age from its own back end. That is
# the CPU while torch owns the chips, so JAX would refuse every kernel unless it is told that this is no such VM.
older_mosaic_ir = SharedContext(_forward_compatible)


def mesh_of(chip: Chip, sizes: tuple[int, ...] = (), names: tuple[str, ...] = ()) -> Any:
    """Returns an AbstractMesh that names its chip.

    jax 0.10 looks the chip up to lower some operations, such as `//`. Unless the mesh names it, JAX opens the chip.
    """
    sharding: Any = jax.sharding
    if jax.__version_info__ < (0, 10) or not chip.device_kinds:
        return sharding.AbstractMesh(sizes, names)
    device = sharding.AbstractDevice(chip.device_kinds[0], chip.cores, "tpu")
    return sharding.AbstractMesh(sizes, names, abstract_device=device)


@contextlib.contextmanager
def tracing_kernel(chip: Chip) -> Iterator[None]:
    """Traces with a TPU's 32-bit indices, and under a mesh that names the chip if there is no other mesh."""
    is_free = mesh_lib.get_abstract_mesh().empty
    with use_x64(False), mesh_lib.use_abstract_mesh(mesh_of(chip)) if is_free else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _cpu_alone() -> Iterator[None]:
    before = config.jax_platforms.value
    if not environment.has_tpu() or xla_bridge.backends_are_initialized() or before == "cpu":
        yield
        return
    cpu = xla_bridge._backend_factories["cpu"]
    if not hasattr(cpu.factory, "cache_info"):  # What is compiled now must find the same client later.
        cpu.factory = functools.cache(cpu.factory)
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", before)
        xla_bridge._clear_backends()
        xla_bridge.get_backend.cache_clear()


# Asked for any device, JAX starts every back end, and so takes the chips or waits for the slice's other hosts. Within
# this context it starts only the CPU's. Afterwards it counts as not started, so the user's own JAX code gets the TPU.
leaving_the_tpu_alone = SharedContext(_cpu_alone)


def mosaic_context() -> Any:
    """Returns a new MLIR context that can read a serialized kernel. JAX has no public way to load Mosaic's dialect."""
    context = mlir.make_ir_context()
    tpu.register_dialect(context)  # type: ignore[attr-defined]
    context.allow_unregistered_dialects = True
    return context


def renumber_devices(module: Any, devices: Sequence[int]) -> None:
    """Rewrites a StableHLO module so that device i becomes `devices[i]`.

    An AbstractMesh always numbers its devices in order. Were a permuted mesh lowered so, XLA would move every operand
    to another device and back. JAX has no public way to edit a module.
    """
    new = np.asarray(devices)

    def renumber(operation: Any) -> Any:
        attributes = operation.attributes
        if "mhlo.sharding" in attributes:
            proto = xla_client.HloSharding.from_string(ir.StringAttr(attributes["mhlo.sharding"]).value).to_proto()
            if proto.type == xla_client.OpSharding.Type.OTHER:
                order = new[xla_client.HloSharding.from_proto(proto).tile_assignment_devices()]
                proto.iota_reshape_dims, proto.iota_transpose_perm = [], []
                proto.tile_assignment_devices = order.tolist()
                attributes["mhlo.sharding"] = ir.StringAttr.get(str(xla_client.HloSharding.from_proto(proto)))
        for name in ("replica_groups", "source_target_pairs"):
            if name in attributes:
                groups = np.array(ir.DenseIntElementsAttr(attributes[name]))
                attributes[name] = ir.DenseIntElementsAttr.get(new[groups].astype(np.int64))
        return ir.WalkResult.ADVANCE  # type: ignore[attr-defined]

    with module.context:
        module.operation.walk(renumber)
