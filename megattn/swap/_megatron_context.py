"""Megatron's context parallelism, as a Sharding.

Megatron cuts each document into two chunks for each rank, and gives rank r the r-th from the start and from the end.
For one document of a suitable length that is our own balanced order. Otherwise the ranks first trade tokens.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from megattn.parallel import Sharding

_STRATEGIES = {None: "ring", "p2p": "ring", "all_gather": "all_gather", "a2a": "ulysses"}
_whole_masks = WeakIdKeyDictionary()  # so that only the first layer gathers a mask


def strategy_of(cp_comm_type: str | None) -> str:
    if cp_comm_type not in _STRATEGIES:
        raise ValueError(f"cp_comm_type is {cp_comm_type!r}, but CoreAttention needs p2p, all_gather or a2a")
    return _STRATEGIES[cp_comm_type]


class ContextGroup(NamedTuple):
    """One call's ranks. `offsets` delimit the packed documents in the whole sequence, if there are any."""

    group: dist.ProcessGroup
    sharding: Sharding
    offsets: tuple[int, ...] | None

    @classmethod
    def of(cls, group: dist.ProcessGroup, strategy: str, device_type: str, offsets: Tensor | None) -> ContextGroup:
        edges = None if offsets is None else tuple(offsets.tolist())
        return cls(group, _sharding(group, strategy, device_type), edges)

    # Whatever all ranks share, such as sinks, gets its whole gradient on each, which Megatron then sums over the ranks.
    # So the gradient is divided on its way into attention, and multiplied again for the ranks' own tokens.

    def whole(self, x: Tensor) -> Tensor:
        """Takes this rank's [B, H, tokens, size], and returns the whole sequence as a DTensor."""
        there, back = _trades(self, x.shape[2], x.device)
        own = _Trade.apply(x, there, back, self.group.size())
        return DTensor.from_local(own.contiguous(), self.sharding.mesh, [Shard(2)])

    def own(self, x: Tensor) -> Tensor:
        assert isinstance(x, DTensor)
        local = x.to_local()
        there, back = _trades(self, local.shape[2], x.device)
        return _Trade.apply(local, back, there, 1 / self.group.size())  # type: ignore[no-any-return]

    def whole_mask(self, dense: Tensor, tokens: int) -> Tensor:
        """Megatron gives each rank the rows of its own queries."""
        if dense.dim() != 4 or dense.shape[2] != tokens:
            return dense
        version = None if dense.is_inference() else dense._version
        if version is None or _whole_masks.get(dense, (None,))[0] != version:
            parts = [torch.empty_like(dense, memory_format=torch.contiguous_format) for _ in range(self.group.size())]
            dist.all_gather(parts, dense.contiguous(), self.group)
            natural = torch.from_numpy(_megatrons_order(self, tokens).argsort()).to(dense.device)
            _whole_masks[dense] = version, torch.cat(parts, 2).index_select(2, natural)
        whole: Tensor = _whole_masks[dense][1]
        return whole


@functools.cache
def _sharding(group: dist.ProcessGroup, strategy: str, device_type: str) -> Sharding:
    mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=("cp",))
    return Sharding(mesh, sequence="cp", strategy=strategy, balanced=True)


def _megatrons_order(context: ContextGroup, tokens: int) -> np.ndarray:
    """Returns the positions of all ranks' tokens, one rank after the other."""
    ranks = context.group.size()
    offsets = context.offsets or (0, tokens * ranks)
    if offsets[-1] != tokens * ranks or (np.diff(offsets) % (2 * ranks)).any():
        raise ValueError(
            f"with context parallelism on {ranks} ranks of {tokens} tokens each, the sequences must add up to "
            f"{tokens * ranks} tokens and each be a multiple of {2 * ranks}, got {np.diff(offsets).tolist()}: pad them"
        )
    chunks = np.hstack([np.arange(start, stop).reshape(2 * ranks, -1) for start, stop in itertools.pairwise(offsets)])
    return np.sort(np.hstack([chunks[:ranks], chunks[::-1][:ranks]])).ravel()


class _Plan(NamedTuple):
    group: dist.ProcessGroup
    leaving: Tensor  # this rank's tokens, sorted by the rank that they go to
    given: list[int]
    taken: list[int]
    arranged: Tensor  # for each place, the token that belongs there among those that arrived

    def apply(self, x: Tensor) -> Tensor:
        leaving = rearrange(x, "b h s d -> s b h d").index_select(0, self.leaving).contiguous()
        arrived = torch.empty_like(leaving)
        dist.all_to_all_single(arrived, leaving, self.taken, self.given, self.group)
        return rearrange(arrived.index_select(0, self.arranged), "s b h d -> b h s d")


@functools.lru_cache(8)
def _trades(context: ContextGroup, tokens: int, device: torch.device) -> tuple[_Plan | None, _Plan | None]:
    """Returns the trade from Megatron's order to ours and the one back, or None where the orders agree."""
    ranks, me = context.group.size(), context.group.rank()
    sources = _megatrons_order(context, tokens).argsort()[context.sharding.token_order(tokens * ranks)]
    if (sources == np.arange(len(sources))).all():
        return None, None

    def plan(sources: np.ndarray) -> _Plan:
        goals, senders = np.flatnonzero(sources // tokens == me), sources[me * tokens : (me + 1) * tokens] // tokens
        leaving, arranged = (
            torch.from_numpy(x).to(device) for x in (sources[goals] % tokens, senders.argsort(kind="stable").argsort())
        )
        given, taken = (np.bincount(x, minlength=ranks).tolist() for x in (goals // tokens, senders))
        return _Plan(context.group, leaving, given, taken, arranged)

    return plan(sources), plan(sources.argsort())


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Plan | None, back: _Plan | None, factor: float) -> Tensor:
        ctx.back, ctx.factor = back, factor
        return x.view_as(x) if there is None else there.apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient if ctx.back is None else ctx.back.apply(gradient)) * ctx.factor, None, None, None
