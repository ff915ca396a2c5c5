"""Stands between a call and its kernel, in eager mode and under every tracer. A known call costs one look-up."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch

from megattn.backends.interface import Backend
from megattn.backends.registry import PALLAS_BACKENDS, REGISTERED, lacking
from megattn.backends.saved_activations import is_keeping
from megattn.backends.self_check import hosts, ladder, verdicts
from megattn.backends.self_check.ladder import Question, Rung
from megattn.backends.self_check.outline import Dims, Outline, kernel_sizes
from megattn.common.errors import InputError
from megattn.common.imports import installed
from megattn.core import torch_compat
from megattn.core.call import Call
from megattn.core.rotation import without_rotary
from megattn.core.schedule import CACHE_SIZE
from megattn.core.serialization import deserialize, serialize
from megattn.hardware import devices, xla_compat

SWITCH = "MEGATTN_SELF_CHECK"
KERNELS = frozenset({*PALLAS_BACKENDS, "flex"})
Value = TypeVar("Value")
_STEPS = types.ModuleType("megattn_steps")  # torch.compile can follow an object that it finds as an attribute
_inside = threading.local()
_one_at_a_time = threading.Lock()


def _slot(*key: Any) -> list[Rung | None]:
    return []


# Processes that ask together must also forget together, so their calls never compete with those of one process.
_alone, _together = (functools.lru_cache(CACHE_SIZE)(_slot) for _ in range(2))


def proven(backend: Backend, call: Call, mesh: Any, is_automatic: bool) -> tuple[Backend, Call]:
    """Returns the back end and the call to run in place of these. `mesh` is the DeviceMesh of a sharded call."""
    settings, trains = call.settings, call.needs_gradient()
    may_replace = is_automatic and settings.tiling is None
    if torch.compiler.is_dynamo_compiling():
        step = _step_in_a_graph(backend, call, mesh, may_replace, trains)
    else:
        step = _step(backend, call, mesh, may_replace, trains or is_keeping())
    if step is None or step.name == "default":
        return backend, call
    if step.name != "winner":
        call = without_rotary(call)
    if step.name != "blockwise":
        return backend, call.with_settings(tiling=step.tiling, without=step.without)
    if settings.split is not None and mesh is None:  # On a torch_xla mesh, only pallas has the other strategies.
        call = call.with_settings(split=replace(settings.split, strategy="all_gather"))
    return REGISTERED["blockwise"], call


def confirm(outline: Outline, device_type: str) -> None:
    """Checks a kernel that is about to be built although no call announced it, as in a graph of dynamic shapes."""
    if not hasattr(_inside, "check") and not torch.compiler.is_exporting():
        device = torch.device(device_type)
        if not ladder.has_passed(outline, device):
            apart(functools.partial(ladder.confirm, outline, device), device)


def is_on(device_type: str) -> bool:
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise InputError(f"{SWITCH} is {switch!r}: set it to 0 or 1, or unset it to check on accelerators only")
    if device_type == "meta" or devices.is_only_lowering():
        return False
    return switch == "1" if switch else devices.is_accelerator(device_type)


def _step(backend: Backend, call: Call, mesh: Any, may_replace: bool, trains: bool) -> Rung | None:
    device, run = call.operands.q.device, hosts.current_run
    slots = _alone if mesh is None and run is None else _together
    switches = os.environ.get(SWITCH), devices.is_only_lowering()
    try:
        sizes = kernel_sizes(backend.name, call.operands)
        slot = slots(backend, call.settings, sizes, device, may_replace, trains, run and run.number, switches)
    except TypeError:  # A tracer has made a size symbolic.
        slot = []
    if not slot:
        if torch.compiler.is_exporting() or not _can_run(backend, call, mesh):
            return None  # An exported program is checked where it runs.
        names, tensors = call.operands.flatten()
        outline = Outline.of(backend.name, call.settings, names, [Dims.of(x) for x in tensors], trains)
        slot.append(_settled(outline, device, mesh, may_replace))
    return slot[0]


def _step_in_a_graph(backend: Backend, call: Call, mesh: Any, may_replace: bool, trains: bool) -> Rung | None:
    if not (_has_a_say(backend.name, call.q.device.type) and _can_run(backend, call, mesh)):
        return None
    names, tensors = call.operands.flatten()
    for x in tensors:
        torch_compat.show_example(x)
    name = _step_for_examples(backend.name, serialize(call.settings), names, mesh, may_replace, trains)
    return getattr(_STEPS, name) if name else None


@torch.compiler.assume_constant_result
def _step_for_examples(
    backend: str, settings: str, names: tuple[str, ...], mesh: Any, may_replace: bool, trains: bool
) -> str:
    """Runs while torch.compile traces. Returns the attribute of `_STEPS` that holds the step."""
    tensors = torch_compat.examples_shown(len(names))
    if torch.compiler.is_exporting():
        return ""
    outline = Outline.of(backend, deserialize(settings), names, [Dims.of(x) for x in tensors], trains)
    step = _settled(outline, tensors[0].device, mesh, may_replace)
    name = "step_" + serialize(step).encode().hex()
    setattr(_STEPS, name, step)
    return name


def _can_run(backend: Backend, call: Call, mesh: Any) -> bool:
    """A call that is empty needs no kernel, and one that its back end cannot take is about to be refused."""
    local = call if mesh is None else call.with_settings(split=None)
    return call.q.numel() > 0 and call.k.numel() > 0 and lacking(backend, local, call.q.device.type) is None


@torch.compiler.assume_constant_result
def _has_a_say(backend: str, device_type: str) -> bool:
    """Says whether the check or a stored winner may apply."""
    if backend == "flex":
        return is_on(device_type)
    has_winners = devices.is_accelerator(device_type) and not devices.is_only_lowering()
    return (is_on(device_type) or has_winners) and device_type not in ("cuda", "mps") and installed("jax")


@torch.compiler.disable
def _settled(outline: Outline, device: torch.device, mesh: Any, may_replace: bool) -> Rung | None:
    if not _has_a_say(outline.backend, device.type):
        return None
    question = Question(outline, device, is_on(device.type), may_replace, mesh)
    return apart(functools.partial(ladder.settle, question), device)


def apart(work: Callable[[], Value], device: torch.device) -> Value:
    """Runs `work` on a thread of its own, and waits for it.

    That thread has none of the caller's tracers, dispatch modes, transforms, autocast or hooks.
    """
    outcome: list[Any] = []

    def run() -> None:
        _inside.check = True
        try:
            with _one_at_a_time, contextlib.ExitStack() as stack:
                # Autograd's own thread for the device may be the caller, who is waiting.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(torch.autograd.set_detect_anomaly(False))  # The test data holds NaN.
                if device.type == "cuda":
                    stack.enter_context(torch.cuda.device(device))
                if device.type == "xla":
                    stack.enter_context(xla_compat.lazy_and_free_to_run())
                outcome.extend((work(), None))
        except BaseException as error:
            outcome.extend((None, error))

    with _innocent_if_stopped():
        torch_compat.outside_the_compiler(run)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


@contextlib.contextmanager
def _innocent_if_stopped() -> Iterator[None]:
    """Keeps Ctrl-C, a preemption or a closed terminal from counting as a kernel's abort."""

    def stop(number: int, _: object) -> None:
        verdicts.forget_running()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            verdicts.forget_running()
            raise
