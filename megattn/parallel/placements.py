"""Turns a list of mesh axes for each dimension into DTensor's placements, and moves tensors to them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from megattn.parallel import Sharding
from megattn.parallel.layout.base import PartitionSpec


def placements(sharding: Sharding, spec: PartitionSpec, summed: Sequence[str] = ()) -> list[Placement]:
    """Along the axes in `summed`, each rank holds one term of a sum."""
    by_axis: dict[str, Placement] = dict.fromkeys(summed, Partial())
    by_axis |= {axis: Shard(dim) for dim, axes in enumerate(spec) for axis in axes}
    return [by_axis.get(axis, Replicate()) for axis in sharding.axis_names]


def redistributed(x: Tensor, sharding: Sharding, spec: PartitionSpec) -> DTensor:
    """Returns x split as `spec` says. A plain tensor counts as replicated."""
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, sharding.mesh, placements(sharding, ()), run_check=False)
    if x.device_mesh != sharding.mesh:
        raise ValueError(f"a tensor is on {x.device_mesh} but sharding has {sharding.mesh}: use one mesh")
    return x.redistribute(sharding.mesh, placements(sharding, spec))


def local_part(x: Tensor, sharding: Sharding, spec: PartitionSpec, summed: Sequence[str] = ()) -> Tensor:
    """Returns this rank's shard. Along the axes in `summed` that do not split it, its gradient is summed over ranks."""
    return redistributed(x, sharding, spec).to_local(grad_placements=placements(sharding, spec, summed))


def from_local_parts(
    local: Tensor, shape: Sequence[int], sharding: Sharding, spec: PartitionSpec, summed: Sequence[str] = ()
) -> DTensor:
    """Joins each rank's shard into a DTensor. The whole shape must be stated, since the shards may be uneven."""
    whole, where = torch.empty(shape, device="meta"), placements(sharding, spec, summed)
    return DTensor.from_local(local.contiguous(), sharding.mesh, where, shape=whole.shape, stride=whole.stride())
