"""The steps of a layer that depend on the mesh, in their form for one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from megattn.parallel import Sharding

PartitionSpec = tuple[tuple[str, ...], ...]  # for each dimension, the mesh axes that split it
Parallelism = Literal["column", "row", "whole"]  # the tensor axes split a projection's outputs, its inputs or neither


class QueryShare:
    """Hands each device its own queries and all of their keys, for work that treats each query and group on its own.

    Tensors come as [B, S] or [B, S, heads, D]. The heads are split only if that cuts no group.
    """

    cuts_tokens = False

    def queries(self, x: Tensor) -> Tensor:
        """Returns [B, pieces, S / pieces, ...]. A device holds one piece."""
        return x[:, None]

    def keys(self, x: Tensor) -> Tensor:
        return x

    def joined(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Undoes `queries`, for a result of this whole shape."""
        return x.flatten(1, 2)

    def total(self, x: Tensor) -> Tensor:
        """Adds up the devices' sums over their queries."""
        return x


class MeshShare(QueryShare):
    def __init__(self, sharding: Sharding, groups: int) -> None:
        self.sharding, self.cuts_tokens = sharding, sharding.sequence_shards > 1
        self.heads = () if groups % sharding.head_shards else sharding.heads

    def spec(self, shape: Sequence[int], *tokens: tuple[str, ...]) -> PartitionSpec:
        features = () if len(shape) == 2 else (self.heads if shape[2] > 1 else (), ())
        return self.sharding.batch, *tokens, *features


class Layout:
    """Says where weights and activations lie. Activations are [B, S, features], and weights are [out, in]."""

    heads: tuple[str, ...] = ()
    fsdp: tuple[str, ...] = ()

    def projection(self, kind: Parallelism, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias)

    def specs(self, **kinds: Parallelism) -> dict[str, PartitionSpec]:
        """Returns how the parameters of the submodules with these names are split."""
        specs: dict[str, PartitionSpec] = {}
        for name, kind in kinds.items():
            if kind == "column":
                specs |= {f"{name}.weight": (self.heads, self.fsdp), f"{name}.bias": (self.heads,)}
            elif kind == "whole":
                specs[f"{name}.weight"] = ((), self.fsdp)
            else:
                specs[f"{name}.weight"] = (self.fsdp, self.heads)
        return specs | {".base_layer.".join(name.rsplit(".", 1)): x for name, x in specs.items()}  # peft's names

    def shard(self, module: nn.Module, specs: Mapping[str, PartitionSpec]) -> None:
        """Splits the module's parameters in place. Those with no spec are replicated."""

    def linear(self, kind: Parallelism, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def embed(self, tokens: Tensor, table: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return F.embedding(tokens, table).to(dtype or table.dtype)

    def cut_tokens(self, x: Tensor, count: int) -> list[Tensor]:
        """Cuts [B, S, ...] into parts, of which each takes equally many tokens from every device."""
        return list(x.chunk(count, 1))

    def by_tokens(self, x: Tensor) -> Tensor:
        """Lays out [B, S, ...] as a column-parallel projection takes it."""
        return x

    def by_heads(self, x: Tensor) -> Tensor:
        """Lays out [B, heads, S, D] as attention takes it."""
        return x

    def stream(self, hidden: Tensor) -> Tensor:
        """Lays out the residual stream: by rows and tokens, and whole along its features."""
        return hidden

    def without_padding(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        """Puts zeros in the padded tokens. A weight's gradient sums over all tokens, so one NaN would spoil it."""
        return torch.where(segment_ids[..., None] < 0, 0.0, hidden)

    def whole_groups(self, qkv: Tensor, groups: int) -> Tensor:
        """Makes sure that no shard of the features cuts one of `groups` equal parts."""
        return qkv

    def map_heads(self, function: Callable[..., Tensor], x: Tensor, *shared: Tensor) -> Tensor:
        """Returns `function(x, *shared)`, which must treat each token and head of x, [B, S, heads, D], on its own.

        All heads share the other tensors, which are [B or 1, S, 1, size].
        """
        return function(x, *shared)

    def cache_buffer(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns zeros of [B, heads, slots, D]. Each device holds all the slots of its rows and heads."""
        if device.type == "xla":  # Zeros that were made on the device would be one more program to compile.
            return torch.zeros(shape, dtype=dtype).to(device)
        return torch.zeros(shape, dtype=dtype, device=device)

    def map_cache(self, function: Callable[..., Tensor], buffer: Tensor, new: Tensor, *by_row: Tensor) -> Tensor:
        """Returns `function(buffer, new, *by_row)`, which must treat each row and head on its own.

        The first two and the result are [B, heads, tokens, D]. The others are [B, ...], and need no gradient.
        """
        return function(buffer, new, *by_row)

    def cache_rows(self, buffer: Tensor, rows: Tensor) -> Tensor:
        """Returns a new buffer that holds these rows of a cache's buffer, wherever they lay."""
        return buffer[rows]

    def share(self, groups: int) -> QueryShare:
        return QueryShare()

    def whole_rows(self, ids: Tensor) -> Tensor:
        """Returns ordinary ids, [B, S], and keeps all of a row on each device that has part of it."""
        return ids

    def unsplit(self, x: Tensor) -> Tensor:
        """Returns x, which is a small and ordinary tensor, and keeps all of it on every device."""
        return x

    def dropout(self, hidden: Tensor, rate: float) -> Tensor:
        return F.dropout(hidden, rate)

    def whole(self, x: Tensor) -> Tensor:
        """Returns an ordinary tensor that holds all of x."""
        return x

    def like(self, given: Tensor, result: Tensor) -> Tensor:
        """Returns the result as the kind of tensor that the caller gave: a DTensor or a plain one."""
        return result


class ParallelLinear(nn.Linear):
    def __init__(self, layout: Layout, kind: Parallelism, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.layout, self.kind = layout, kind

    def forward(self, input: Tensor) -> Tensor:
        return self.layout.linear(self.kind, input, self.weight, self.bias)


class MeshLayout(Layout):
    sharding: Sharding

    def cache_spec(self, shape: Sequence[int]) -> PartitionSpec:
        return self.sharding.batch, () if shape[1] % self.sharding.head_shards else self.heads, (), ()

    def projection(self, kind: Parallelism, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
        return ParallelLinear(self, kind, inputs, outputs, bias)
