"""Hands a call to the back end that was named, or to the best one for its device."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from megattn.backends import choice
from megattn.backends.blockwise import ops as _blockwise_ops  # noqa: F401
from megattn.backends.flex import tiles as _flex_ops  # noqa: F401
from megattn.backends.interface import Backend
from megattn.backends.pallas import ops as _pallas_ops  # noqa: F401
from megattn.backends.registry import REGISTERED, check_takes
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.parallel import Sharding, is_on_xla, xla_mesh

# The three unused imports above register the custom ops, which an exported program needs before any call is made.


def attend(name: str, call: Call, sharding: Sharding | None) -> Result:
    backend, split = REGISTERED[choice.automatic(call) if name == "auto" else name], call.settings.split
    if sharding is None or split is None:
        return _run(backend, call)
    split.check(call.q.shape[0], call.q.shape[1])
    if not is_on_xla(sharding):
        from megattn.parallel import device_mesh  # DTensor is slow to import

        return device_mesh.attend(functools.partial(_run, backend), call, sharding)
    if "xla_mesh" in backend.supports:  # Such a back end takes whole tensors, and splits them itself.
        xla_mesh.check(call.q)
        return _run(backend, call)
    check_takes(backend, call)  # The strategy is checked here, since the back end's own call has no split.
    xla_mesh.check(call.q)
    return xla_mesh.attend(functools.partial(_run, backend), call, sharding)


def _run(backend: Backend, call: Call) -> Result:
    if (sinks := call.operands.sinks) is not None:
        return _add_sinks(_run(backend, call.with_operands(sinks=None)), sinks)
    if not (call.q.numel() and call.k.numel()):
        return _attend_to_nothing(call)
    check_takes(backend, call)
    return backend.attend(call)


def _attend_to_nothing(call: Call) -> Result:
    """With no rows, queries or keys there are no scores. The empty products keep the result in autograd's graph."""
    scores = call.q @ call.k[:, :1].mT
    lse = scores.sum(-1, dtype=torch.promote_types(scores.dtype, torch.float32)) - math.inf
    return Result(scores @ call.v[:, :1], lse, lse.detach())


def _add_sinks(result: Result, sinks: Tensor) -> Result:
    """A sink only enlarges the softmax's denominator. So rescaling by lse gives the exact output and gradients."""
    assert result.lse is not None
    sees_no_key = result.lse == -math.inf
    keys_only = result.lse.masked_fill(sees_no_key, 0)
    sink = sinks.to(keys_only.dtype)[:, None]
    shift = torch.maximum(keys_only, sink).detach()  # torch_xla would run logaddexp on the host
    lse = shift + torch.log(torch.exp(keys_only - shift) + torch.exp(sink - shift))
    out = (result.out * torch.exp(keys_only - lse)[..., None]).to(result.out.dtype)
    return Result(out, lse.masked_fill(sees_no_key, -math.inf), result.max_logit)
