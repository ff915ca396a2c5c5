"""The layout on a torch_xla mesh: annotations, from which the compiler derives the collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch_xla.distributed.spmd as xs
from torch import Tensor, nn
from torch_xla.distributed.spmd.xla_sharding import XLAPatchedLinear

from megattn.parallel.layout.base import MeshLayout, MeshShare, Parallelism, PartitionSpec, QueryShare

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class XlaLayout(MeshLayout):
    def __init__(self, sharding: Sharding, fsdp: tuple[str, ...], sequence_parallel: bool) -> None:
        self.sharding, self.heads, self.fsdp = sharding, sharding.heads, fsdp
        self._stream = (sharding.batch, sharding.sequence + (self.heads if sequence_parallel else ()), ())

    @property
    def _tokens(self) -> PartitionSpec:
        return self.sharding.batch, self.sharding.sequence

    def shard(self, module: nn.Module, specs: Mapping[str, PartitionSpec]) -> None:
        """Weights that nothing splits stay unannotated, so that a wrapper such as FSDPv2 may shard them."""
        for name, parameter in module.named_parameters():
            if parameter.device.type == "xla":
                self.mark(parameter, specs.get(name, ()))

    def mark(self, x: Tensor, spec: PartitionSpec) -> Tensor:
        """Annotates x in place."""
        if any(spec):
            xs.mark_sharding(x, self.sharding.mesh, _partition(spec))
        return x

    def pin(self, x: Tensor, spec: PartitionSpec) -> Tensor:
        """Returns x, with both it and its gradient held to `spec`."""
        if x.device.type != "xla":
            return x  # attention() refuses it by name
        # The product is a new tensor, free of any annotation that x has. XLA removes it.
        return xs.mark_sharding_with_gradients(x * 1, self.sharding.mesh, _partition(spec))

    def linear(self, kind: Parallelism, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Uses an einsum. `F.linear` would merge rows and tokens, and the merged dimension cannot keep both splits."""
        if x.device.type != "xla":
            return super().linear(kind, x, weight, bias)
        wide = (*self._tokens, self.heads)
        if kind == "column":
            return self.pin(XLAPatchedLinear.apply(self.by_tokens(x), weight, bias), wide)
        if kind == "whole":
            return self.stream(XLAPatchedLinear.apply(self.stream(x), weight, bias))
        return self.stream(XLAPatchedLinear.apply(self.pin(x, wide), weight, bias))

    def cache_buffer(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = super().cache_buffer(shape, dtype, device)
        return self.mark(buffer, self.cache_spec(shape)) if device.type == "xla" else buffer

    def map_cache(self, function: Callable[..., Tensor], buffer: Tensor, new: Tensor, *by_row: Tensor) -> Tensor:
        """Works in a manual region, since the compiler would gather the whole cache in order to index its rows."""
        spec, mesh = self.cache_spec(buffer.shape), self.sharding.mesh
        if buffer.device.type != "xla" or buffer.requires_grad or new.requires_grad:  # The region drops gradients.
            return self.pin(function(buffer, new, *by_row), spec)
        specs = [spec, spec, *((spec[0], *[()] * (x.dim() - 1)) for x in by_row)]
        local = [
            xs.enable_manual_sharding(x * 1, _partition(own), mesh=mesh).global_tensor
            for x, own in zip((buffer, new, *by_row), specs, strict=True)
        ]
        out = function(*local)
        shape = buffer.shape[:2] + out.shape[2:]
        return xs.disable_manual_sharding(out, _partition(spec), shape, mesh=mesh).global_tensor  # type: ignore[no-any-return]

    def cache_rows(self, buffer: Tensor, rows: Tensor) -> Tensor:
        spec = self.cache_spec(buffer.shape)
        return self.pin(self.pin(buffer, ((), *spec[1:]))[self.unsplit(rows)], spec)

    def share(self, groups: int) -> QueryShare:
        return _XlaShare(self, groups)

    def whole_rows(self, ids: Tensor) -> Tensor:
        return self.pin(ids, (self.sharding.batch, ()))

    def unsplit(self, x: Tensor) -> Tensor:
        """The compiler would split even a few ids to suit their neighbours, and it crashes on indexing such shards."""
        return self.pin(x, ((),) * x.dim())

    def embed(self, tokens: Tensor, table: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Moves whichever is smaller, the table or a device's embeddings. Indexing keeps rows and tokens apart."""
        held = tokens.numel() // (self.sharding.batch_shards * self.sharding.sequence_shards)
        if held >= len(table) or math.prod(self.sharding.mesh.shape()[axis] for axis in self.fsdp) == 1:
            return self.stream(self.pin(table, ((), ()))[tokens]).to(dtype or table.dtype)
        # A device looks up its own columns for all that share the table, and an all-to-all deals them out.
        rows, places = (tuple(axis for axis in axes if axis not in self.fsdp) for axes in self._tokens)
        columns = (rows, places, self.fsdp)
        found = self.pin(self.pin(table, ((), self.fsdp))[self.pin(tokens, (rows, places))], columns)
        return self.stream(self.by_tokens(self.pin(found.to(dtype or table.dtype), columns)))

    def cut_tokens(self, x: Tensor, count: int) -> list[Tensor]:
        parts = self.by_tokens(x).unflatten(1, (self.sharding.sequence_shards, count, -1)).unbind(2)
        return [self.by_tokens(part.flatten(1, 2)) for part in parts]

    def by_tokens(self, x: Tensor) -> Tensor:
        return self.pin(x, (*self._tokens, *[()] * (x.dim() - 2)))

    def by_heads(self, x: Tensor) -> Tensor:
        return self.pin(x, (self.sharding.batch, self.heads, self.sharding.sequence, ()))

    def stream(self, hidden: Tensor) -> Tensor:
        return self.pin(hidden, self._stream)


class _XlaShare(MeshShare):
    def __init__(self, layout: XlaLayout, groups: int) -> None:
        super().__init__(layout.sharding, groups)
        self.pin = layout.pin

    def queries(self, x: Tensor) -> Tensor:
        axes = () if x.shape[1] % self.sharding.sequence_shards else self.sharding.sequence
        pieces = x.unflatten(1, (self.sharding.sequence_shards if axes else 1, -1))
        return self.pin(pieces, self.spec(x.shape, axes, ()))

    def keys(self, x: Tensor) -> Tensor:
        return self.pin(x, self.spec(x.shape, ()))

    def joined(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.pin(x.flatten(1, 2), self.spec(shape, self.sharding.sequence))


def _partition(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple(axes or None for axes in spec)
