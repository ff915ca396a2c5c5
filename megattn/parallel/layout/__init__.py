"""Where a layer's weights and activations lie on a mesh: Megatron's column and row parallelism."""

from __future__ import annotations

from megattn.parallel import Sharding, is_on_xla
from megattn.parallel.layout.base import Layout, PartitionSpec

__all__ = ["Layout", "PartitionSpec", "layout_for"]


def layout_for(sharding: Sharding | None, fsdp: tuple[str, ...] = (), sequence_parallel: bool = False) -> Layout:
    if sharding is None:
        return Layout()
    if is_on_xla(sharding):
        from megattn.parallel.layout.xla import XlaLayout

        return XlaLayout(sharding, fsdp, sequence_parallel)
    from megattn.parallel.layout.dtensor import DTensorLayout

    return DTensorLayout(sharding, sequence_parallel)
