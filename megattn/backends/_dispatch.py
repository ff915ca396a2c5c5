"""Hands a call to the back end that was named, or to the best one for its device."""

from __future__ import annotations

import functools
import logging

import torch

from megattn.backends import _blockwise, _reference
from megattn.backends._call import Call, Result

_log = logging.getLogger("megattn")


def attend(backend: str, call: Call) -> Result:
    if backend == "auto":
        backend = _automatic(call.q.device.type)
    return _reference.attend(call) if backend == "reference" else _blockwise.attend(call)


@torch.compiler.assume_constant_result
def _automatic(device_type: str) -> str:
    return _choose(device_type)


@functools.cache
def _choose(device_type: str) -> str:
    _log.info("backend 'auto' takes %r on %s", "blockwise", device_type)
    return "blockwise"
