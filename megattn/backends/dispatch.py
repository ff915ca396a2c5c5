"""Hands a call to the back end that was named, or to the best one for its device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from megattn.backends import PALLAS_BACKENDS, blockwise, choice, flex, pallas
from megattn.backends.reference import dense
from megattn.core.call import Call, Result
from megattn.parallel import xla_mesh

_BACKENDS: dict[str, Callable[[Call], Result]] = {
    "pallas": pallas.attend,
    "pallas_call_jax": functools.partial(pallas.attend, backend="pallas_call_jax"),
    "flex": flex.attend,
    "blockwise": blockwise.attend,
    "reference": dense.attend,
}


def attend(backend: str, call: Call) -> Result:
    sharding = call.sharding
    strategy = "all_gather" if sharding is None else sharding.strategy
    if backend == "auto":
        backend = choice.automatic(call)
    if backend not in PALLAS_BACKENDS and call.settings.tiling is not None:
        raise ValueError(f"tiling is for the back end 'pallas', not {backend!r}: set backend='pallas' or tiling=None")
    if backend not in PALLAS_BACKENDS and strategy != "all_gather":
        raise ValueError(f"the strategy {strategy!r} needs the back end 'pallas', not {backend!r}")

    if sharding is None:
        return _run(backend, call)
    sharding._split.check(call.q.shape[0], call.q.shape[1])
    if not sharding._on_xla:
        from megattn.parallel import device_mesh  # DTensor is slow to import

        return device_mesh.attend(functools.partial(_run, backend), call, sharding)
    xla_mesh.check(call.q)
    return (
        _run(backend, call)
        if backend in PALLAS_BACKENDS
        else xla_mesh.attend(functools.partial(_run, backend), call, sharding)
    )


def _run(backend: str, call: Call) -> Result:
    result = _BACKENDS[backend](call) if call.q.numel() and call.k.numel() else _attend_to_nothing(call)
    return result if call.sinks is None else _add_sinks(result, call.sinks)


def _attend_to_nothing(call: Call) -> Result:
    """With no rows, queries or keys there are no scores. The empty products keep the result in autograd's graph."""
    scores = call.q @ call.k[:, :1].mT
    lse = scores.sum(-1, dtype=torch.promote_types(scores.dtype, torch.float32)) - math.inf
    return Result(scores @ call.v[:, :1], lse, lse.detach())


def _add_sinks(result: Result, sinks: Tensor) -> Result:
    """A sink only enlarges the softmax's denominator, so rescaling by lse gives it, and its gradient, exactly."""
    assert result.lse is not None
    sees_no_key = result.lse == -math.inf
    keys_only = result.lse.masked_fill(sees_no_key, 0)
    sink = sinks.to(keys_only.dtype)[:, None]
    shift = torch.maximum(keys_only, sink).detach()  # torch_xla would run logaddexp on the host
    lse = shift + torch.log(torch.exp(keys_only - shift) + torch.exp(sink - shift))
    out = (result.out * torch.exp(keys_only - lse)[..., None]).to(result.out.dtype)
    return Result(out, lse.masked_fill(sees_no_key, -math.inf), result.max_logit)
