"""The layout on a torch DeviceMesh. Each rank computes on its shard, and DTensor's placements give the collectives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megattn.parallel.collectives import from_local_parts, local_part, placements, redistributed
from megattn.parallel.layout.base import MeshLayout, MeshShare, Parallelism, PartitionSpec, QueryShare

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class DTensorLayout(MeshLayout):
    """Every parameter and activation is a DTensor on the sharding's mesh. A plain tensor counts as replicated."""

    def __init__(self, sharding: Sharding, sequence_parallel: bool) -> None:
        self.sharding, self.heads = sharding, sharding.heads
        self._tokens = (sharding.batch, sharding.sequence)
        self._stream = (sharding.batch, sharding.sequence + (self.heads if sequence_parallel else ()))

    def shard(self, module: nn.Module, specs: Mapping[str, PartitionSpec]) -> None:
        for name, parameter in list(module.named_parameters()):
            if not isinstance(parameter, DTensor):
                owner, _, leaf = name.rpartition(".")
                split = distribute_tensor(
                    parameter.detach(), self.sharding.mesh, placements(self.sharding, specs.get(name, ()))
                )
                module.get_submodule(owner).register_parameter(leaf, nn.Parameter(split, parameter.requires_grad))

    def linear(self, kind: Parallelism, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        shape, wide = (*x.shape[:2], weight.shape[0]), (*self._tokens, self.heads)
        if kind == "column":
            bias = None if bias is None else self._local_weight(bias, (self.heads,))
            out = F.linear(self.local(x, self._tokens, self.heads), self._local_weight(weight, (self.heads,)), bias)
            return from_local_parts(out, shape, self.sharding, wide)
        if kind == "whole":
            summed = sum(self._stream, ())
            bias = None if bias is None else self.local(bias, (), summed)
            out = F.linear(self.local(x, self._stream), self.local(weight, (), summed), bias)
            return from_local_parts(out, shape, self.sharding, self._stream)
        out = F.linear(self.local(x, wide), self._local_weight(weight, ((), self.heads)))
        out = self.stream(from_local_parts(out, shape, self.sharding, self._tokens, summed=self.heads))
        return out if bias is None else out + bias.to(out.dtype)

    def embed(self, tokens: Tensor, table: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        hidden = super().embed(self.local(tokens, self._tokens), self._local_weight(table, ()), dtype)
        hidden = self.stream(from_local_parts(hidden, (*tokens.shape, table.shape[1]), self.sharding, self._tokens))
        # The copy's local part needs no gradient, like that of a compiled block's output. Otherwise the first block
        # would get a graph of its own.
        return hidden.clone()

    def cut_tokens(self, x: Tensor, count: int) -> list[Tensor]:
        shape, parts = (len(x), x.shape[1] // count, *x.shape[2:]), self.local(x, self._tokens).chunk(count, 1)
        return [from_local_parts(part.contiguous(), shape, self.sharding, self._tokens) for part in parts]

    def stream(self, hidden: Tensor) -> Tensor:
        return redistributed(hidden, self.sharding, self._stream)

    def without_padding(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        ids = self.local(segment_ids.expand(hidden.shape[0], -1), self._stream)
        cleared = super().without_padding(self.local(hidden, self._stream), ids)
        return from_local_parts(cleared, hidden.shape, self.sharding, self._stream)

    def whole_groups(self, qkv: Tensor, groups: int) -> Tensor:
        """If the head shards would cut a KV group, this splits the tokens over them instead.

        Replicating would not serve, since in torch 2.9 indexing a DTensor that is split nowhere corrupts its shape.
        """
        batch, sequence = self._tokens
        return (
            redistributed(qkv, self.sharding, (batch, sequence + self.heads))
            if groups % self.sharding.head_shards
            else qkv
        )

    def map_heads(self, function: Callable[..., Tensor], x: Tensor, *shared: Tensor) -> Tensor:
        heads = () if x.shape[2] % self.sharding.head_shards else self.heads
        shared = tuple(each.expand(len(x), -1, -1, -1) if len(each) < len(x) else each for each in shared)
        spec = (*self._tokens, heads)
        out = function(self.local(x, spec), *(self.local(each, self._tokens, heads) for each in shared))
        return from_local_parts(out, (*x.shape[:3], out.shape[3]), self.sharding, spec)

    def cache_buffer(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        where = placements(self.sharding, self.cache_spec(shape))
        return dtensor.zeros(shape, dtype=dtype, device_mesh=self.sharding.mesh, placements=where)

    def map_cache(self, function: Callable[..., Tensor], buffer: Tensor, new: Tensor, *by_row: Tensor) -> Tensor:
        spec = self.cache_spec(buffer.shape)
        out = function(self.local(buffer, spec), self.local(new, spec), *(self.local(x, spec[:1]) for x in by_row))
        return from_local_parts(out, (*buffer.shape[:2], *out.shape[2:]), self.sharding, spec)

    def cache_rows(self, buffer: Tensor, rows: Tensor) -> Tensor:
        spec = self.cache_spec(buffer.shape)
        every_row, shape = ((), *spec[1:]), (len(rows), *buffer.shape[1:])
        taken = from_local_parts(self.local(buffer, every_row)[rows], shape, self.sharding, every_row)
        return redistributed(taken, self.sharding, spec)

    def share(self, groups: int) -> QueryShare:
        return _RankShare(self.sharding, groups)

    def dropout(self, hidden: Tensor, rate: float) -> Tensor:
        """Draws the same mask on ranks that hold the same token, and different masks for different shards. All ranks
        must have seeded torch alike.
        """
        local, seed = self.local(hidden, self._stream), int(torch.randint(2**31, ()))
        for axis in sum(self._stream, ()):
            seed = seed * self.sharding.mesh[axis].size() + self.sharding.mesh.get_local_rank(axis)
        draws = torch.rand(local.shape, generator=torch.Generator(local.device).manual_seed(seed), device=local.device)
        return from_local_parts(local * (draws >= rate) / (1 - rate), hidden.shape, self.sharding, self._stream)

    def whole(self, x: Tensor) -> Tensor:
        return x.full_tensor() if isinstance(x, DTensor) else x

    def like(self, given: Tensor, result: Tensor) -> Tensor:
        return result if isinstance(given, DTensor) else self.whole(result)

    def local(self, x: Tensor, spec: PartitionSpec, summed: Sequence[str] = ()) -> Tensor:
        return local_part(x, self.sharding, spec, summed)

    def _local_weight(self, weight: Tensor, spec: PartitionSpec) -> Tensor:
        return self.local(weight, spec, summed=sum(self._tokens, ()))


class _RankShare(MeshShare):
    def queries(self, x: Tensor) -> Tensor:
        return local_part(x, self.sharding, self.spec(x.shape, self.sharding.sequence), self.heads)[:, None]

    def keys(self, x: Tensor) -> Tensor:
        return local_part(x, self.sharding, self.spec(x.shape, ()), self.sharding.sequence + self.heads)

    def joined(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return from_local_parts(x[:, 0], shape, self.sharding, self.spec(shape, self.sharding.sequence))

    def total(self, x: Tensor) -> Tensor:
        summed = self.sharding.batch + self.sharding.sequence + self.heads
        return from_local_parts(x, (), self.sharding, (), summed).full_tensor()
