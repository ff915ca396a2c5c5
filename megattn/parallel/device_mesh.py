"""Sharding on a torch DeviceMesh. Each rank runs a back end on its own queries, against the keys that it gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from megattn.core.call import Call
from megattn.core.operands import Operands, Result
from megattn.core.settings import Shard
from megattn.parallel import Sharding, split_of
from megattn.parallel.layout.base import PartitionSpec
from megattn.parallel.placements import from_local_parts, local_part
from megattn.parallel.reordering import reordered, repeat_kv_heads


def attend(backend: Callable[[Call], Result], call: Call, sharding: Sharding) -> Result:
    """Plain tensors count as replicated. The results are DTensors if q is one."""
    split, rank, (batch, heads, q_len, _) = split_of(sharding), _Rank(sharding), call.q.shape
    local = rank.operands(call.operands)

    def attend_piece(own: slice, first_query: int) -> Result:
        shard = Shard(rank.first(batch, split.batch), rank.first(heads, split.heads), first_query, heads, q_len)
        piece = local.map_queries(lambda x, axis: x[(slice(None),) * axis + (own,)])
        return backend(Call(call.settings._replace(split=None, shard=shard), piece))

    def whole(*pieces: Any) -> Any:
        if pieces[0] is None:
            return None
        joined = torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]
        x = from_local_parts(joined, (batch, heads, q_len, *joined.shape[3:]), sharding, rank.by_queries)
        return x if isinstance(call.q, DTensor) else x.full_tensor()

    return Result(*map(whole, *(attend_piece(*piece) for piece in rank.query_pieces(q_len))))


class _Rank:
    """This process's place in the mesh."""

    def __init__(self, sharding: Sharding) -> None:
        self.sharding, self.mesh, self.split = sharding, sharding.mesh, split_of(sharding)
        self.by_queries = (sharding.batch, sharding.heads, sharding.sequence)

    def part(self, x: Tensor, spec: PartitionSpec) -> Tensor:
        """A tensor that is whole along an axis that splits the work gets a partial gradient from each rank."""
        return local_part(x, self.sharding, spec, summed=sum(self.by_queries, ()))

    def operands(self, whole: Operands) -> Operands:
        """Returns this rank's queries, and all the keys of its batch rows and heads."""
        batch, heads, sequence = self.by_queries
        k, v = (self.repeated_part(x) for x in (whole.k, whole.v))
        own = {name: self.part(x, ()) for name, x in whole.scalars().items() if isinstance(x, DTensor)}
        if whole.q_ids is not None:
            own["q_ids"] = self.part(whole.q_ids, (batch, sequence))
            own["k_ids"] = reordered(self.part(whole.k_ids, (batch,)), 1, self.split, natural=True)
        if whole.sinks is not None:
            own["sinks"] = self.part(whole.sinks, (heads,))
        captured = [
            self.part(x, (batch if len(x) > 1 else (), heads if x.shape[1] > 1 else ())) for x in whole.captured
        ]
        return whole._replace(q=self.part(whole.q, self.by_queries), k=k, v=v, captured=tuple(captured), **own)

    def repeated_part(self, x: Tensor) -> Tensor:
        """Returns all keys or values of the KV heads that this rank's query heads use, in natural order."""
        split = self.split
        if split.kv_copies(x.shape[1]) == 1:
            own = self.part(x, (split.batch, split.heads))
        else:
            every = repeat_kv_heads(self.part(x, (split.batch,)), split)
            own = every.narrow(1, self.first(every.shape[1], split.heads), every.shape[1] // split.shards(split.heads))
        return reordered(own, 2, split, natural=True)

    def index(self, axes: tuple[str, ...]) -> int:
        """Returns this rank's number among the shards of these axes. A DTensor nests its axes in the mesh's order."""
        index = 0
        for axis, size in zip(self.split.axis_names, self.split.axis_sizes, strict=True):
            if axis in axes:
                index = index * size + self.mesh.get_local_rank(axis)
        return index

    def first(self, size: int, axes: tuple[str, ...]) -> int:
        """Returns where this rank's part of a dimension starts. If the size does not divide evenly, the last parts are
        short.
        """
        return self.index(axes) * -(-size // self.split.shards(axes))

    def query_pieces(self, q_len: int) -> list[tuple[slice, int]]:
        """Returns each stretch of this rank's queries that is consecutive in the sequence, and its start there."""
        split = self.split
        if not split.arrives_balanced(q_len):
            return [(slice(None), self.first(q_len, split.sequence))]
        size, chunks = q_len // (2 * split.shards(split.sequence)), split.chunks()[self.index(split.sequence)]
        return [(slice(n * size, (n + 1) * size), chunk * size) for n, chunk in enumerate(chunks)]
