"""Sharding on a torch DeviceMesh. Each rank runs a back end on its own part, and the strategy brings it the keys."""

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
from megattn.parallel.collectives import RankRing, RankUlysses, from_local_parts, local_part
from megattn.parallel.layout.base import PartitionSpec
from megattn.parallel.reordering import reordered, repeat_kv_heads

Run = Callable[[Call, RankRing | None], Result]  # With a ring, the call has only this rank's keys, but all their ids.


def attend(run: Run, call: Call, sharding: Sharding) -> Result:
    """Plain tensors count as replicated. The results are DTensors if q is one."""
    rank = _Rank(sharding, call, run)
    strategy = sharding.strategy if sharding.sequence_shards > 1 else "all_gather"
    local = rank.in_a_ring() if strategy == "ring" else rank.by_heads() if strategy == "ulysses" else rank.gathering()

    def whole(own: Any) -> Any:
        if own is None:
            return None
        x = from_local_parts(own, (*call.q.shape[:3], *own.shape[3:]), sharding, rank.by_queries)
        return x if isinstance(call.q, DTensor) else x.full_tensor()

    return Result(*map(whole, local))


class _Rank:
    """This process's place in the mesh, and its share of a call. A strategy returns its own queries' results."""

    def __init__(self, sharding: Sharding, call: Call, run: Run) -> None:
        self.sharding, self.split, self.call, self._run = sharding, split_of(sharding), call, run
        self.by_queries = (sharding.batch, sharding.heads, sharding.sequence)

    def run(self, call: Call, ring: RankRing | None) -> Result:
        """Drops the statistics that nobody asked for. Only some ranks may have them, and all must exchange the same."""
        result, settings = self._run(call, ring), call.settings
        return Result(
            result.out, result.lse if settings.needs_lse else None, result.max_logit if settings.needs_max else None
        )

    def gathering(self) -> Result:
        local, results, start = self.operands(()), [], 0
        local = local._replace(k=self.natural(local.k, 2), v=self.natural(local.v, 2))
        for piece in self.split.pieces(self.index(self.split.sequence), self.call.q.shape[2]):
            own = local.map_queries(lambda x, axis: x.narrow(axis, start, len(piece)))  # noqa: B023
            results.append(self.run(self.placed(own, first_query=piece.start), None))
            start += len(piece)
        if len(results) == 1:
            return results[0]
        return Result(*[None if parts[0] is None else torch.cat(parts, 2) for parts in zip(*results, strict=True)])

    def in_a_ring(self) -> Result:
        ring = RankRing(self.sharding, self.call.q.shape[2], self.call.k.shape[2])
        return self.run(self.placed(self.operands(self.split.sequence)), ring)

    def by_heads(self) -> Result:
        whole, local, trade = self.call.operands, self.operands(self.split.sequence), RankUlysses(self.sharding)
        count = local.q.shape[1] // self.sharding.sequence_shards
        first = self.index(self.split.sequence) * count
        q, k, v = (trade.to_heads(own, x.shape[2]) for own, x in zip(local[:3], whole[:3], strict=True))
        own = local._replace(
            q=q,
            k=k,
            v=v,
            q_ids=None if whole.q_ids is None else self.natural(self.part(whole.q_ids, (self.split.batch,)), 1),
            sinks=None if local.sinks is None else local.sinks.narrow(0, first, count),
            captured=tuple([x.narrow(1, first, count) if x.shape[1] > 1 else x for x in local.captured]),
        )
        out, *statistics = self.run(self.placed(own, skipped_heads=first), None)
        tokens = local.q.shape[2]
        back = [None if x is None else trade.to_tokens(x[..., None], tokens)[..., 0] for x in statistics]
        return Result(trade.to_tokens(out, tokens), *back)

    def placed(self, operands: Operands, first_query: int = 0, skipped_heads: int = 0) -> Call:
        (batch, heads, q_len, _), split = self.call.q.shape, self.split
        first_head = self.first(heads, split.heads) + skipped_heads
        shard = Shard(self.first(batch, split.batch), first_head, first_query, heads, q_len)
        return Call(self.call.settings._replace(split=None, shard=shard), operands)

    def part(self, x: Tensor, spec: PartitionSpec) -> Tensor:
        """A tensor that is whole along an axis that splits the work gets a partial gradient from each rank."""
        return local_part(x, self.sharding, spec, summed=sum(self.by_queries, ()))

    def natural(self, x: Tensor, dim: int) -> Tensor:
        return reordered(x, dim, self.split, natural=True)

    def operands(self, key_axes: tuple[str, ...]) -> Operands:
        """Returns this rank's rows, heads and queries. `key_axes` split its keys, but never their ids."""
        (batch, heads, sequence), whole = self.by_queries, self.call.operands
        k, v = (self.repeated_part(x, key_axes) for x in (whole.k, whole.v))
        own = {name: self.part(x, ()) for name, x in whole.scalars().items() if isinstance(x, DTensor)}
        if whole.q_ids is not None:
            own["q_ids"] = self.part(whole.q_ids, (batch, sequence))
            own["k_ids"] = self.natural(self.part(whole.k_ids, (batch,)), 1)
        if (x := whole.selection) is not None:
            own["selection"] = (
                self.part(x, (batch, (), sequence)) if x.shape[1] == 1 else self.repeated_part(x, sequence)
            )
        if whole.sinks is not None:
            own["sinks"] = self.part(whole.sinks, (heads,))
        captured = [
            self.part(x, (batch if len(x) > 1 else (), heads if x.shape[1] > 1 else ())) for x in whole.captured
        ]
        return whole._replace(q=self.part(whole.q, self.by_queries), k=k, v=v, captured=tuple(captured), **own)

    def repeated_part(self, x: Tensor, key_axes: tuple[str, ...]) -> Tensor:
        """Returns the keys, values or selections of the KV heads that this rank's query heads use."""
        split = self.split
        if x.shape[1] % split.shards(split.heads) == 0:
            own = self.part(x, (split.batch, split.heads, key_axes))
            copies = split.kv_copies(x.shape[1])
            return own if copies == 1 else own.repeat_interleave(copies, 1)
        every = repeat_kv_heads(self.part(x, (split.batch, (), key_axes)), split)
        return every.narrow(1, self.first(every.shape[1], split.heads), every.shape[1] // split.shards(split.heads))

    def index(self, axes: tuple[str, ...]) -> int:
        """Returns this rank's number among the shards of these axes."""
        return self.split.index(axes, self.sharding.mesh.get_local_rank)

    def first(self, size: int, axes: tuple[str, ...]) -> int:
        """Returns where this rank's part of a dimension starts. The shards divide the size."""
        return self.index(axes) * (size // self.split.shards(axes))
