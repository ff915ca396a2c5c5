"""Reads a stored weight onto a torch_xla mesh. Each host reads only the shards of its own devices."""

from __future__ import annotations

import ctypes
import functools
import math

import numpy as np
import torch
import torch_xla.distributed.spmd as xs
from torch import Tensor

from megattn.hardware import xla_compat
from megattn.models.weights import StoredWeights
from megattn.parallel.layout import PartitionSpec


def read_sharded(stored: StoredWeights, name: str, mesh: xs.Mesh, spec: PartitionSpec) -> Tensor:
    # glibc, which torch_xla needs, would keep the freed copies of earlier weights until they added up to the model.
    ctypes.CDLL(None).malloc_trim(0)
    shape, lengths = stored.shapes[name], mesh.shape()
    spec = spec or ((),) * len(shape)
    # XLA gives all shards one size, and pads those that reach past the end.
    sizes = [math.ceil(n / math.prod(lengths[axis] for axis in axes)) for n, axes in zip(shape, spec, strict=True)]

    def offsets_of(device: int) -> tuple[int, ...]:
        place = dict(zip(lengths, np.argwhere(mesh.get_logical_mesh() == device)[0].tolist(), strict=True))
        numbers = (functools.reduce(lambda n, axis: n * lengths[axis] + place[axis], axes, 0) for axes in spec)
        return tuple(number * size for number, size in zip(numbers, sizes, strict=True))

    @functools.cache  # Devices that hold copies of one shard share a single reading of it.
    def read(offsets: tuple[int, ...]) -> Tensor:
        shard = torch.zeros(sizes)
        if (real := shard[tuple(slice(max(n - at, 0)) for n, at in zip(shape, offsets, strict=True))]).numel():
            stored.fill(name, real, offsets)
        return shard

    shards = [read(offsets_of(device)) for device in xla_compat.local_device_ids()]
    return xla_compat.from_local_shards(shards, mesh.get_op_sharding(tuple(axes or None for axes in spec)), shape)
