"""Hands a call to the back end that was named, or to the best one for its device."""

from __future__ import annotations

import functools
import logging
import math

import torch
from torch import Tensor

from megattn.backends import _blockwise, _devices, _pallas, _reference, _xla_mesh
from megattn.backends._call import Call, Result

_log = logging.getLogger("megattn")
_BACKENDS = {"pallas": _pallas.attend, "blockwise": _blockwise.attend, "reference": _reference.attend}


def attend(backend: str, call: Call) -> Result:
    sharding = call.sharding
    strategy = "all_gather" if sharding is None else sharding.strategy
    if backend == "auto":
        backend = _automatic(call.q.device.type, strategy)
    if backend != "pallas" and call.spec.tiling is not None:
        raise ValueError(f"tiling is for the back end 'pallas', not {backend!r}: set backend='pallas' or tiling=None")
    if backend != "pallas" and strategy != "all_gather":
        raise ValueError(f"the strategy {strategy!r} needs the back end 'pallas', not {backend!r}")

    if sharding is None:
        return _run(backend, call)
    sharding._split.check(call.q.shape[0], call.q.shape[1])
    if not sharding._on_xla:
        from megattn.backends import _device_mesh  # DTensor is slow to import

        return _device_mesh.attend(functools.partial(_run, backend), call, sharding)
    _xla_mesh.check(call.q)
    return (
        _run(backend, call)
        if backend == "pallas"
        else _xla_mesh.attend(functools.partial(_run, backend), call, sharding)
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
    blind = result.lse == -math.inf
    keys_only = result.lse.masked_fill(blind, 0)
    sink = sinks.to(keys_only.dtype)[:, None]
    shift = torch.maximum(keys_only, sink).detach()  # torch_xla would run logaddexp on the host
    lse = shift + torch.log(torch.exp(keys_only - shift) + torch.exp(sink - shift))
    out = (result.out * torch.exp(keys_only - lse)[..., None]).to(result.out.dtype)
    return Result(out, lse.masked_fill(blind, -math.inf), result.max_logit)


@torch.compiler.assume_constant_result
def _automatic(device_type: str, strategy: str) -> str:
    return _choose(device_type, device_type == "xla" and _devices.tpu_chip() is not None, strategy)


@functools.cache
def _choose(device_type: str, on_tpu: bool, strategy: str) -> str:
    if on_tpu:
        backend, reason = "pallas", "the device is a TPU"
    elif strategy != "all_gather":
        backend, reason = "pallas", f"no other has the strategy {strategy!r}"
    else:
        backend, reason = "blockwise", "the device is no TPU"
    _log.info("backend 'auto' takes %r on %s, because %s", backend, device_type, reason)
    return backend
