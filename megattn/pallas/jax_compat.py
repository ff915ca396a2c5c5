"""The private names of JAX that lowering needs, each with its reason."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, xla_bridge
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from megattn.common.scoped import SharedContext

# Scoped switches. JAX has no public one for Shardy, and has moved its public one for x64 between releases.
use_shardy = config.use_shardy_partitioner
use_x64 = config.enable_x64


@contextlib.contextmanager
def _forward_compatible() -> Iterator[None]:
    platforms = xla_bridge.FORCE_FORWARD_COMPAT_LOWERING_PLATFORMS if jax.__version_info__ < (0, 8) else {"tpu"}
    added = {"tpu"} - platforms
    platforms |= added
    try:
        yield
    finally:
        platforms -= added


# Makes JAX emit the older version of Mosaic's IR. jax 0.7.1 emits version 8, but libtpu 0.0.21, which torch_xla 2.9
# pins beside it, accepts only version 7. Later releases of JAX need no such switch.
older_mosaic_ir = SharedContext(_forward_compatible)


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
