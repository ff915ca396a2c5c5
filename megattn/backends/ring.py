"""Ring attention over the ranks of a DeviceMesh, on any back end that returns lse.

Autograd would keep the keys of every hop, which is what a ring is meant to avoid. So only the rank's own operands and
its final results are saved, and the backward pass sends the keys round again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn.backends.interface import Backend
from megattn.backends.registry import check_takes
from megattn.backends.saved_activations import replaced_by, run_or_replay
from megattn.core.call import Call
from megattn.core.operands import Operands, Result
from megattn.core.settings import KeyShard, Settings, Shard
from megattn.core.split import live_hops, sees_anything
from megattn.core.tensor_checks import without_autocast
from megattn.parallel.collectives import RankRing

Compute = Callable[[Call], Result]


def attend(backend: Backend, compute: Compute, call: Call, ring: RankRing) -> Result:
    """`compute` runs the back end on one piece of this rank's queries and one of the keys that are passing."""
    settings = call.settings._replace(needs_lse=True, key_shard=KeyShard(0, ring.k_len))
    check_takes(backend, Call(settings, call.operands))  # All ranks refuse alike, even one that would see no key.
    names, tensors = call.operands.flatten()
    out, lse, max_logit, offset = _Ring.apply(_RingContext(backend, compute, settings, names, ring), *tensors)
    return (
        Result(out, lse, max_logit if settings.needs_max else None, offset) if call.settings.needs_lse else Result(out)
    )


class _RingStep(NamedTuple):
    """Some queries and some keys, with their places in this rank's tensors."""

    queries: slice
    keys: slice
    call: Call


class _RingContext(NamedTuple):
    backend: Backend
    compute: Compute
    settings: Settings
    names: tuple[str, ...]
    ring: RankRing

    def hops(self, own: Operands) -> Iterator[tuple[int, Operands]]:
        """Yields each hop with its keys. Those of the next hop travel meanwhile."""
        hops = live_hops(*self._mask(own), self.ring.queries, self.ring.keys)
        for hop, onward in zip(hops, (*hops[1:], hops[-1]), strict=True):
            arrival = self.ring.send((own.k, own.v), hop, onward)
            yield hop, own
            k, v = arrival()
            own = own._replace(k=k, v=v)

    def steps(self, hop: int, here: Operands) -> Iterator[_RingStep]:
        whole = self.settings.placed(here.q.shape)
        for own_queries, queries in _numbered(self.ring.queries[self.ring.index]):
            for own_keys, keys in _numbered(self.ring.keys_at(hop)):
                if not sees_anything(*self._mask(here), (queries,), (keys,)):
                    continue
                part = here._replace(q=here.q[:, :, own_queries], k=here.k[:, :, own_keys], v=here.v[:, :, own_keys])
                if here.q_ids is not None:
                    part = part._replace(q_ids=here.q_ids[:, own_queries], k_ids=here.k_ids[:, keys.start : keys.stop])
                shard = Shard(whole.first_row, whole.first_head, queries.start, whole.heads, whole.q_len)
                settings = self.settings._replace(shard=shard, key_shard=KeyShard(keys.start, self.ring.k_len))
                yield _RingStep(own_queries, own_keys, Call(settings, part))

    def _mask(self, own: Operands) -> tuple[Any, int, int]:
        whole = self.settings.placed(own.q.shape)
        return self.settings.mask, whole.heads, self.ring.k_len - whole.q_len


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: _RingContext, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = tuple(run_or_replay(lambda: _forward(context, Operands.unflatten(context.names, tensors))))
        ctx.context = context
        ctx.save_for_backward(*tensors, *results)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        context, saved = ctx.context, ctx.saved_tensors
        own, total = Operands.unflatten(context.names, saved[:-4]), Result(*saved[-4:])
        with without_autocast(own.q):
            dq, dk, dv, *trained = _backward(context, own, total, d_out, d_lse)
        by_place = dict(zip(context.settings.trained(), trained, strict=True))
        captured = (by_place.get(place) for place in range(len(own.captured)))
        return None, dq, dk, dv, *(next(captured) if name == "captured" else None for name in context.names[3:])


def _forward(context: _RingContext, own: Operands) -> Sequence[Tensor]:
    rows, wide = own.q.shape[:3], torch.promote_types(own.q.dtype, torch.float32)
    statistics = (own.q.new_full(rows, -math.inf, dtype=wide) for _ in range(3))
    total = Result(own.q.new_zeros(*rows, own.v.shape[3], dtype=wide), *statistics)
    for hop, here in context.hops(own):
        for queries, _, call in context.steps(hop, here):
            for whole, part in zip(total, _merged(_of(total, queries), context.compute(call)), strict=True):
                whole[:, :, queries] = part
    return total._replace(out=total.out.to(own.q.dtype))


def _backward(context: _RingContext, own: Operands, total: Result, d_out: Tensor, d_lse: Tensor) -> list[Tensor]:
    """Returns the gradients of q, k, v and the trained captured inputs. Those of the keys follow their keys round."""
    inputs = [own.q, own.k, own.v, *(own.captured[place] for place in context.settings.trained())]
    dq, dk, dv, *trained = (torch.zeros_like(x, dtype=total.lse.dtype) for x in inputs)
    last = 0
    for hop, here in context.hops(own):
        arrival, last = context.ring.send((dk, dv), last, hop), hop
        for queries, keys, call in context.steps(hop, here):
            found = _gradients(context, call, _of(total, queries), d_out[:, :, queries], d_lse[:, :, queries])
            dk, dv = arrival()
            for whole, part in zip((dq[:, :, queries], dk[:, :, keys], dv[:, :, keys], *trained), found, strict=True):
                whole += part
        dk, dv = arrival()
    dk, dv = context.ring.send((dk, dv), last, 0)()
    return [gradient.to(x.dtype) for gradient, x in zip((dq, dk, dv, *trained), inputs, strict=True)]


def _gradients(context: _RingContext, call: Call, total: Result, d_out: Tensor, d_lse: Tensor) -> Sequence[Tensor]:
    """Differentiates one step's share of the result over all keys."""
    q, k, v = (x.detach().requires_grad_() for x in call.operands[:3])
    trained = call.settings.trained()
    captured = tuple(x.detach().requires_grad_(place in trained) for place, x in enumerate(call.operands.captured))
    outputs = context.backend._outputs_for(call, total)
    with torch.enable_grad(), replaced_by(outputs):
        part = context.compute(call.with_operands(q=q, k=k, v=v, captured=captured))
    if outputs is None:  # The part was computed again, and is normalised over its own keys.
        share = (_relative(part, total.lse_offset) - _finite(total.lse)).exp()
        d_lse = (d_lse + (d_out * (part.out.to(share.dtype) - total.out)).sum(3)) * share
        d_out = (d_out * share[..., None]).masked_fill(share[..., None] == 0, 0).to(d_out.dtype)
        d_lse = d_lse.masked_fill(share == 0, 0)  # A padded query's cotangents may be NaN.
    wanted = [q, k, v, *(captured[place] for place in trained)]
    return torch.autograd.grad((part.out, part.lse), wanted, (d_out, d_lse), materialize_grads=True)


def _merged(total: Result, part: Result) -> Result:
    """Combines the attention over two sets of keys into the attention over both."""
    offset = torch.maximum(total.lse_offset, _offset(part))
    first, second = _relative(total, offset), _relative(part, offset)
    lse = torch.logaddexp(first, second)
    out = total.out * (first - _finite(lse)).exp()[..., None] + part.out * (second - _finite(lse)).exp()[..., None]
    greatest = total.max_logit if part.max_logit is None else torch.maximum(total.max_logit, part.max_logit)
    return Result(out, lse, greatest, offset)


def _offset(part: Result) -> Tensor:
    offset = torch.zeros_like(part.lse) if part.lse_offset is None else part.lse_offset
    return offset.masked_fill(part.lse == -math.inf, -math.inf)


def _relative(part: Result, offset: Tensor) -> Tensor:
    """Returns the whole lse less `offset`. The large numbers cancel first, so that the log of the sum survives."""
    return part.lse + (_offset(part) - _finite(offset))


def _finite(statistic: Tensor) -> Tensor:
    """Gives a query that sees no key a statistic of 0, so that subtracting it makes no NaN."""
    return statistic.masked_fill(statistic == -math.inf, 0)


def _of(result: Result, queries: slice) -> Result:
    return Result(*(x[:, :, queries] for x in result))


def _numbered(pieces: tuple[range, ...]) -> Iterator[tuple[slice, range]]:
    """Yields each piece after its place in the rank's own tensors."""
    return ((slice(n * len(piece), (n + 1) * len(piece)), piece) for n, piece in enumerate(pieces))
