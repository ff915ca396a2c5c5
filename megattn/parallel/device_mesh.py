"""Sharding on a torch DeviceMesh: each rank runs a back end on its own queries, against keys that it gathers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import tensor as dt

from megattn.core.call import Call, Result, reordered, repeat_kv_heads
from megattn.core.settings import Shard

if TYPE_CHECKING:
    from megattn.parallel import Sharding


def attend(backend: Callable[[Call], Result], call: Call, sharding: Sharding) -> Result:
    """Plain tensors count as replicated. The results are DTensors if q is one."""
    split, rank, (batch, heads, q_len, _) = sharding._split, _Rank(sharding), call.q.shape
    by_queries = {0: split.batch, 1: split.heads, 2: split.sequence}
    k, v = (rank.repeated_part(x) for x in (call.k, call.v))
    q_ids, k_ids = call.q_ids, call.k_ids
    if q_ids is not None and k_ids is not None:
        q_ids = rank.part(q_ids, {0: split.batch, 1: split.sequence})
        k_ids = reordered(rank.part(k_ids, {0: split.batch}), 1, split, natural=True)
    sinks = None if call.sinks is None else rank.part(call.sinks, {0: split.heads})
    captured = tuple(rank.part(x, {n: by_queries[n] for n in (0, 1) if x.shape[n] > 1}) for x in call.captured)
    local = Call(rank.part(call.q, by_queries), k, v, call.settings, q_ids, k_ids, call.seed, None, sinks, captured)

    def attend_piece(own: slice, first_query: int) -> Result:
        shard = Shard(rank.first(batch, split.batch), rank.first(heads, split.heads), first_query, heads, q_len)
        ids = None if q_ids is None else q_ids[:, own]
        return backend(replace(local, q=local.q[:, :, own], q_ids=ids, settings=replace(call.settings, shard=shard)))

    def whole(*pieces: Any) -> Any:
        if pieces[0] is None:
            return None
        joined = torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0].contiguous()
        shape = torch.Size((batch, heads, q_len, *joined.shape[3:]))
        stride = torch.empty(shape, device="meta").stride()
        x = dt.DTensor.from_local(joined, sharding.mesh, rank.placements(by_queries), shape=shape, stride=stride)
        return x if isinstance(call.q, dt.DTensor) else x.full_tensor()

    return Result(*map(whole, *(attend_piece(*piece) for piece in rank.query_pieces(q_len))))


class _Rank:
    """This process's place in the mesh. A layout maps a tensor's dimensions to the axes that split them."""

    def __init__(self, sharding: Sharding) -> None:
        self.mesh, self.split = sharding.mesh, sharding._split

    def placements(self, layout: dict[int, tuple[str, ...]], gradient: bool = False) -> list[Any]:
        """A tensor that is whole along an axis that splits the work gets a partial gradient from each rank."""
        split, dimension = self.split, {axis: dim for dim, axes in layout.items() for axis in axes}
        shared = split.batch + split.heads + split.sequence if gradient else ()
        return [
            dt.Shard(dimension[axis]) if axis in dimension else dt.Partial() if axis in shared else dt.Replicate()
            for axis in split.axis_names
        ]

    def part(self, x: Tensor, layout: dict[int, tuple[str, ...]]) -> Tensor:
        if not isinstance(x, dt.DTensor):
            x = dt.DTensor.from_local(x, self.mesh, self.placements({}))
        if x.device_mesh != self.mesh:
            raise ValueError(f"a tensor is on {x.device_mesh} but sharding has {self.mesh}: use one mesh")
        moved = x.redistribute(placements=self.placements(layout))
        return moved.to_local(grad_placements=self.placements(layout, gradient=True))

    def repeated_part(self, x: Tensor) -> Tensor:
        """All of the keys or values of the KV heads that this rank's query heads use, in natural order."""
        split = self.split
        if split.kv_copies(x.shape[1]) == 1:
            own = self.part(x, {0: split.batch, 1: split.heads})
        else:
            every = repeat_kv_heads(self.part(x, {0: split.batch}), split)
            own = every.narrow(1, self.first(every.shape[1], split.heads), every.shape[1] // split.shards(split.heads))
        return reordered(own, 2, split, natural=True)

    def index(self, axes: tuple[str, ...]) -> int:
        """A DTensor nests its axes in the mesh's order."""
        index = 0
        for axis, size in zip(self.split.axis_names, self.split.axis_sizes, strict=True):
            if axis in axes:
                index = index * size + self.mesh.get_local_rank(axis)
        return index

    def first(self, size: int, axes: tuple[str, ...]) -> int:
        """Where this rank's part of a dimension starts. The last parts of one that does not divide are short."""
        return self.index(axes) * -(-size // self.split.shards(axes))

    def query_pieces(self, q_len: int) -> list[tuple[slice, int]]:
        """The stretches of this rank's queries that are consecutive in the sequence, and where each starts."""
        split = self.split
        if not split.arrives_balanced(q_len):
            return [(slice(None), self.first(q_len, split.sequence))]
        size, chunks = q_len // (2 * split.shards(split.sequence)), split.chunks()[self.index(split.sequence)]
        return [(slice(n * size, (n + 1) * size), chunk * size) for n, chunk in enumerate(chunks)]
