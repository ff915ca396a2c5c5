"""Hands a call to the back end that was named, or to the best one for its device."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace

import torch

from megattn.backends import _blockwise, _devices, _pallas, _reference
from megattn.backends._call import Call, Result
from megattn.parallel import _xla

_log = logging.getLogger("megattn")
_PLAIN_TORCH = {"blockwise": _blockwise.attend, "reference": _reference.attend}


def attend(backend: str, call: Call) -> Result:
    if backend == "auto":
        backend = _automatic(call.q.device.type)
    if call.spec.tiling is not None and backend != "pallas":
        raise ValueError(f"tiling sets the Pallas kernel's tiles, but the back end is {backend!r}: leave tiling as None")
    if call.sharding is not None:
        _xla.check(call.sharding, call.q)
    if backend == "pallas":
        return _pallas.attend(call)
    if call.sharding is None:
        return _PLAIN_TORCH[backend](call)
    q, k, v = _xla.annotate(call.sharding, call.q, call.k, call.v)
    return _PLAIN_TORCH[backend](replace(call, q=q, k=k, v=v, sharding=None))


@torch.compiler.assume_constant_result
def _automatic(device_type: str) -> str:
    return _choose(device_type, device_type == "xla" and _devices.tpu_chip() is not None)


@functools.cache
def _choose(device_type: str, on_tpu: bool) -> str:
    backend = "pallas" if on_tpu else "blockwise"
    _log.info("backend 'auto' takes %r on %s, which is %s TPU", backend, device_type, "a" if on_tpu else "no")
    return backend
