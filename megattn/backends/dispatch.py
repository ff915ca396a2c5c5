"""Hands a call to the back end that was named, or to the one that `auto` takes for its device."""

from __future__ import annotations

import functools
import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megattn.backends.blockwise import ops as _blockwise_ops  # noqa: F401
from megattn.backends.flex import tiles as _flex_ops  # noqa: F401
from megattn.backends.interface import Backend
from megattn.backends.pallas import ops as _pallas_ops  # noqa: F401
from megattn.backends.registry import REGISTERED, check_takes, lacking
from megattn.backends.self_check import gate
from megattn.common.imports import installed
from megattn.core.call import Call, zeroed
from megattn.core.operands import Result
from megattn.core.rotation import without_rotary
from megattn.hardware import devices
from megattn.parallel import Sharding, is_on_xla, xla_mesh

if TYPE_CHECKING:
    from megattn.parallel.collectives import RankRing

_log = logging.getLogger("megattn")


class Choice(NamedTuple):
    backend: str
    reason: str
    is_slow: bool = False  # The device has a faster back end, which a missing package rules out.


def automatic(call: Call) -> str:
    """Returns the name of the back end for this call, and logs each new choice once."""
    return _announced(*_facts(call, call.q.device.type))


def explain(call: Call, device_type: str) -> Choice:
    """Returns the choice for such a call on a device of that type, with its reason."""
    return _choose(*_facts(call, device_type))


def _facts(call: Call, device_type: str) -> tuple[str, bool, str, str | None]:
    if device_type != "xla" and call.settings.split is not None:  # On a DeviceMesh every back end has every strategy.
        call = call.with_settings(split=None)
    strategy = "all_gather" if call.settings.split is None else call.settings.split.strategy
    unsupported = lacking(REGISTERED["flex"], call, device_type) if device_type in ("cuda", "mps") else None
    return device_type, devices.tpu_chip(device_type) is not None, strategy, unsupported


def _choose(device_type: str, on_tpu: bool, strategy: str, unsupported: str | None) -> Choice:
    if strategy != "all_gather":
        return Choice("pallas", f"no other has the strategy {strategy!r}")
    if on_tpu and installed("jax"):
        return Choice("pallas", "the device is a TPU")
    if on_tpu:
        fix = f"pip install '.[{'torch-tpu' if device_type == 'tpu' else 'tpu'}]'"
        return Choice("blockwise", f"JAX is missing, so this TPU runs plain torch with static shapes: {fix}", True)
    if device_type == "xla":
        return Choice("blockwise", "the XLA device is no TPU, so it runs plain torch with static shapes")
    if unsupported is not None:
        return Choice("blockwise", f"flex has no {unsupported}")
    if device_type in ("cuda", "mps"):
        return Choice("flex", "FlexAttention has a kernel for this call")
    return Choice("blockwise", "the device is no TPU or GPU")


@torch.compiler.assume_constant_result
def _announced(device_type: str, on_tpu: bool, strategy: str, unsupported: str | None) -> str:
    return _logged_once(device_type, on_tpu, strategy, unsupported)


@functools.cache
def _logged_once(device_type: str, on_tpu: bool, strategy: str, unsupported: str | None) -> str:
    backend, reason, is_slow = _choose(device_type, on_tpu, strategy, unsupported)
    level = logging.WARNING if is_slow else logging.INFO
    _log.log(level, "backend 'auto' takes %r on %s, because %s", backend, device_type, reason)
    return backend


# The three unused imports above register the custom ops, which an exported program needs before any call is made.


def attend(name: str, call: Call, sharding: Sharding | None) -> Result:
    backend, split, mesh = REGISTERED[automatic(call) if name == "auto" else name], call.settings.split, None
    if "rotary" not in backend.supports:
        call = without_rotary(call)
    if sharding is not None and split is not None:
        split.check(call.q.shape[0], call.q.shape[1])
        if is_on_xla(sharding):
            _check_on_an_xla_mesh(backend, call)
        else:
            mesh = sharding.mesh
    if backend.name in gate.KERNELS:
        backend, call = gate.proven(backend, call, mesh, name == "auto")
    if sharding is None or split is None:
        return _run(backend, call)
    if mesh is not None:
        from megattn.parallel import device_mesh  # DTensor is slow to import

        return device_mesh.attend(functools.partial(_run, backend), call, sharding)
    if "xla_mesh" in backend.supports:  # Such a back end takes whole tensors, and splits them itself.
        return _run(backend, call)
    return xla_mesh.attend(functools.partial(_run, backend), call, sharding)


def _check_on_an_xla_mesh(backend: Backend, call: Call) -> None:
    if "xla_mesh" not in backend.supports:
        check_takes(backend, call)  # The strategy is checked here, since the back end's own call has no split.
    xla_mesh.check(call.q)


def _run(backend: Backend, call: Call, ranks: RankRing | None = None) -> Result:
    sinks = call.operands.sinks
    plain = call if sinks is None else call.with_operands(sinks=None)
    if ranks is None:
        result = _without_sinks(backend, plain)
    else:
        from megattn.backends import ring

        result = ring.attend(backend, functools.partial(_without_sinks, backend), plain, ranks)
    if sinks is not None:
        result = _add_sinks(result, sinks)
    if result.lse_offset is None:
        return result
    return Result(result.out, result.lse_offset + result.lse, result.max_logit)


def _without_sinks(backend: Backend, call: Call) -> Result:
    operands = call.operands
    if not (operands.q.numel() and operands.k.numel()):
        return _attend_to_nothing(call)
    check_takes(backend, call)
    if operands.q_ids is None or backend.ignores_padding:
        return backend.attend(call)
    result = backend.attend(call.with_zeroed_padding())
    return result._replace(out=zeroed(result.out, operands.q_ids))


def _attend_to_nothing(call: Call) -> Result:
    """With no rows, queries or keys there are no scores. The empty products keep the result in autograd's graph."""
    scores = call.q @ call.k[:, :1].mT
    lse = scores.sum(-1, dtype=torch.promote_types(scores.dtype, torch.float32)) - math.inf
    return Result(scores @ call.v[:, :1], lse, lse.detach())


def _add_sinks(result: Result, sinks: Tensor) -> Result:
    """A sink only enlarges the softmax's denominator. So rescaling by lse gives the exact output and gradients."""
    sees_no_key, sink = result.lse == -math.inf, sinks.to(result.lse.dtype)[:, None]
    keys = result.lse.masked_fill(sees_no_key, 0)
    offset = 0.0 if result.lse_offset is None else result.lse_offset.masked_fill(sees_no_key, 0)
    # The large numbers cancel first, since adding the log of a sum to a score of -1e9 would round it away.
    shift = torch.maximum(offset + keys, sink).detach()  # torch_xla would run logaddexp on the host
    weight = torch.exp((offset - shift) + keys)
    total = weight + torch.exp(sink - shift)
    # Selecting keeps the cotangent of a query that sees no key, which may be NaN, from the sinks' gradient.
    out = (result.out * (weight / total).masked_fill(sees_no_key, 0)[..., None]).to(result.out.dtype)
    return Result(out, total.log().masked_fill(sees_no_key, -math.inf), result.max_logit, shift)
