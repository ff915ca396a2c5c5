"""How the ranks of a DeviceMesh place tensors, and hand them to each other along the sequence axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from megattn.parallel import Sharding, split_of
from megattn.parallel.layout.base import PartitionSpec
from megattn.parallel.reordering import reordered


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


class RankRing:
    """One rank's view of a ring. `queries` and `keys` list the tokens that each rank starts with."""

    def __init__(self, sharding: Sharding, q_len: int, k_len: int) -> None:
        split, self._group = split_of(sharding), sharding.mesh.get_group(sharding.sequence[0])
        self.index, self.k_len = dist.get_rank(self._group), k_len
        self.queries, self.keys = (
            tuple(split.pieces(shard, length) for shard in range(sharding.sequence_shards)) for length in (q_len, k_len)
        )

    def keys_at(self, hop: int) -> tuple[range, ...]:
        return self.keys[(self.index - hop) % len(self.keys)]

    def send(self, tensors: Sequence[Tensor], hop: int, to_hop: int) -> Callable[[], list[Tensor]]:
        """Starts to trade tensors [B, G, keys, size] of one hop for those of another. Returns a function that waits.

        It is an all-to-all in which each rank has one partner each way, since not every back end has send and receive.
        """
        if hop == to_hop:
            return lambda: list(tensors)
        count, length, works = len(self.keys), sum(map(len, self.keys_at(to_hop))), []
        arriving = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in tensors]
        for new, old in zip(arriving, tensors, strict=True):
            taken, given = [0] * count, [0] * count
            taken[(self.index + hop - to_hop) % count] = new.numel()
            given[(self.index + to_hop - hop) % count] = old.numel()
            works.append(
                dist.all_to_all_single(new.view(-1), old.contiguous().view(-1), taken, given, self._group, True)
            )

        def wait() -> list[Tensor]:
            while works:
                works.pop().wait()
            return arriving

        return wait


class RankUlysses:
    """Trades a rank's part of the sequence, for all its heads, against the whole sequence for some of them."""

    def __init__(self, sharding: Sharding) -> None:
        self._split, self._count = split_of(sharding), sharding.sequence_shards
        self._axis = sharding.mesh, sharding.axis_names.index(sharding.sequence[0])

    def to_heads(self, x: Tensor, length: int) -> Tensor:
        """Takes [B, H, own tokens, size], and returns [B, H / ranks, length, size] in natural order."""
        even = F.pad(x, (0, 0, 0, math.ceil(length / self._count) - x.shape[2]))
        traded = _AllToAll.apply(rearrange(even, "b (n h) s d -> n b h s d", n=self._count), self._axis)
        return reordered(rearrange(traded, "n b h s d -> b h (n s) d")[:, :, :length], 2, self._split, natural=True)

    def to_tokens(self, x: Tensor, own: int) -> Tensor:
        """Undoes `to_heads`, for a rank that has `own` tokens."""
        even = F.pad(reordered(x, 2, self._split, natural=False), (0, 0, 0, -x.shape[2] % self._count))
        traded = _AllToAll.apply(rearrange(even, "b h (n s) d -> n b h s d", n=self._count), self._axis)
        return rearrange(traded, "n b h s d -> b (n h) s d")[:, :, :own]


class _AllToAll(torch.autograd.Function):
    """Sends `x[n]` to rank n. torch's own rule for this needs a contiguous gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Any) -> Tensor:
        ctx.axis = axis
        return _all_to_all(x, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.axis), None


def _all_to_all(x: Tensor, axis: Any) -> Tensor:
    return collectives.wait_tensor(collectives.all_to_all_single(x.contiguous(), None, None, axis))  # type: ignore[no-any-return]
