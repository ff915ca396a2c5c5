"""Which back end `auto` takes, and why."""

from __future__ import annotations

import functools
import logging
from typing import NamedTuple

import torch

from megattn.backends.registry import REGISTERED, lacking
from megattn.common.imports import installed
from megattn.core.call import Call
from megattn.hardware import devices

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
    obstacle = lacking(REGISTERED["flex"], call, device_type) if device_type in ("cuda", "mps") else None
    return device_type, devices.tpu_chip(device_type) is not None, strategy, obstacle


def _choose(device_type: str, on_tpu: bool, strategy: str, obstacle: str | None) -> Choice:
    if strategy != "all_gather":
        return Choice("pallas", f"no other has the strategy {strategy!r}")
    if on_tpu and installed("jax"):
        return Choice("pallas", "the device is a TPU")
    if on_tpu:
        fix = f"pip install '.[{'torch-tpu' if device_type == 'tpu' else 'tpu'}]'"
        return Choice("blockwise", f"JAX is missing, so this TPU runs plain torch with static shapes: {fix}", True)
    if device_type == "xla":
        return Choice("blockwise", "the XLA device is no TPU, so it runs plain torch with static shapes")
    if obstacle is not None:
        return Choice("blockwise", f"flex has no {obstacle}")
    if device_type in ("cuda", "mps"):
        return Choice("flex", "FlexAttention has a kernel for this call")
    return Choice("blockwise", "the device is no TPU or GPU")


@torch.compiler.assume_constant_result
def _announced(device_type: str, on_tpu: bool, strategy: str, obstacle: str | None) -> str:
    return _logged_once(device_type, on_tpu, strategy, obstacle)


@functools.cache
def _logged_once(device_type: str, on_tpu: bool, strategy: str, obstacle: str | None) -> str:
    backend, reason, is_slow = _choose(device_type, on_tpu, strategy, obstacle)
    level = logging.WARNING if is_slow else logging.INFO
    _log.log(level, "backend 'auto' takes %r on %s, because %s", backend, device_type, reason)
    return backend
