"""Finds the fastest configuration of a call that passes on every host: tuned, then plain, then blockwise."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megattn.backends.self_check import hosts, trial, verdicts
from megattn.backends.self_check.outline import Outline, parts_of
from megattn.backends.self_check.verdicts import KernelVerdict, VerdictFile
from megattn.common.errors import InputError
from megattn.core.tiling import TUNED_PATHS, Tiling
from megattn.hardware import devices

_log = logging.getLogger("megattn.self_check")
_COSTS = {
    "default": "the default configuration, which loses what `megattn tune` had gained",
    "plain": "the plain configuration, without tuned paths. By estimate it takes up to 1.6 times as long, and longer "
    "still for decoding or selected blocks",
    "blockwise": "the back end 'blockwise', which runs no kernel. Expect attention to take several times as long",
}


class SelfCheckError(InputError, RuntimeError):
    """No configuration of a back end or a tiling that the caller named has passed the self-check."""


class Rung(NamedTuple):
    """What a call runs."""

    name: str  # "winner", or a key of _COSTS
    tiling: Tiling | None = None
    without: tuple[str, ...] = ()


class Question(NamedTuple):
    outline: Outline
    device: torch.device
    checks: bool  # False only looks for a stored winner.
    may_replace: bool  # whether blockwise may take the call
    mesh: Any = None  # the DeviceMesh of a sharded call


def settle(question: Question) -> Rung:
    """Every process of the call must ask the same question, and each gets the same answer."""
    whole, device, mesh, run = question.outline, question.device, question.mesh, hosts.current_run
    gather = hosts.gather_for(device, mesh) if run is None else run.gather
    parts = parts_of(whole, None if mesh is None else mesh.get_coordinate())
    failed: set[str] = set()  # the layouts that failed on this host
    complaint = None
    for step in _steps(whole, parts, device, gather):
        if not question.checks:
            return step
        own = [part.with_settings(tiling=step.tiling, without=step.without) for part in parts]
        own = [part.without_rotary() for part in own] if step.name == "plain" else own
        layout = "; ".join(dict.fromkeys(described(part, device) for part in own))
        if any(is_same for (is_same,) in hosts.exchange(gather, [layout in failed])):
            continue  # This step would run a kernel that has just failed.
        if complaint is not None:
            _once(logging.WARNING, f"{complaint} megattn steps down to {_COSTS[step.name]}.")
        mine, fault = _fault(own, device, gather)
        subject = f"{whole.backend} on {devices.tpu_chip(device.type) or device.type} for {(own or [whole])[0]}"
        subject += f" ({layout})" if layout else ""
        if fault is None:
            _once(logging.INFO, news := f"The self-check passed: {subject}.")
            if run is not None and whole.trains:
                run.say(news)
            return step
        failed |= {layout} if mine else set()
        complaint = f"The self-check failed: {subject}: {fault}."
    if not question.may_replace:
        raise SelfCheckError(f"{complaint} With backend='auto' and no tiling, megattn would fall back to 'blockwise'.")
    _once(logging.WARNING, f"{complaint} megattn steps down to {_COSTS['blockwise']}.")
    return Rung("blockwise")


def has_passed(whole: Outline, device: torch.device) -> bool:
    """Says whether this process knows that the configuration passes."""
    return all(_verdict(part, device, on_disk=False) == KernelVerdict(None) for part in parts_of(whole, None))


def confirm(whole: Outline, device: torch.device) -> None:
    """Raises unless exactly this configuration passes. It is for a program that was traced, and cannot step down."""
    _, fault = _fault(parts_of(whole, None), device, hosts.gather_for(device, None))
    if fault is not None:
        raise SelfCheckError(
            f"The self-check failed: {whole.backend} for {whole}: {fault}. The kernel is part of a traced program, "
            "so megattn cannot step down: compile with dynamic=False, or set backend='blockwise'."
        )


def _steps(
    whole: Outline, parts: Sequence[Outline], device: torch.device, gather: hosts.Gather | None
) -> Iterator[Rung]:
    tiling, is_pallas = whole.settings.tiling, whole.backend != "flex"
    if is_pallas and tiling is None:
        own = verdicts.stored_winner(parts[0], devices.tpu_chip(device.type) or "interpreter") if parts else None
        if winner := next((text for (text,) in hosts.exchange(gather, [own]) if text), None):
            yield Rung("winner", *verdicts.from_text(winner))
    yield Rung("default", tiling)
    if is_pallas:
        yield Rung("plain", tiling, TUNED_PATHS)


def _fault(parts: Sequence[Outline], device: torch.device, gather: hosts.Gather | None) -> tuple[Any, str | None]:
    """Returns what is wrong on this host, and what is wrong on any.

    If one host has to run a trial then all do, since the chips of a torch_xla mesh run each program together.
    """
    known = [_verdict(part, device) for part in parts]
    mine = next((each.fault for each in known if each is not None and each.fault), None)
    reports = hosts.exchange(gather, [mine, None in known])
    if not any(fault for fault, _ in reports) and any(lacks for _, lacks in reports):
        distinct = {VerdictFile(part, device).path: part for part in parts}
        mine = next(filter(None, (tried(part, device).fault for part in distinct.values())), None)
        reports = hosts.exchange(gather, [mine, False])
    return mine, mine or next((f"on another host, {fault}" for fault, _ in reports if fault), None)


def _verdict(part: Outline, device: torch.device, on_disk: bool = True) -> KernelVerdict | None:
    """Pallas has one forward kernel whether or not the backward pass follows, so a pass of both serves it too."""
    if part.backend != "flex" and not part.trains:
        both = VerdictFile(part._replace(trains=True), device).read(on_disk)
        if both == KernelVerdict(None):
            return both
    return VerdictFile(part, device).read(on_disk)


def tried(part: Outline, device: torch.device) -> KernelVerdict:
    """Runs a trial. An error is not kept on disk, since its cause, such as a lack of memory, may soon be gone."""
    record, outcome = VerdictFile(part, device), None
    with record.running():
        try:
            outcome = trial.run(part, device)
            verdict = KernelVerdict(outcome.fault)
        except Exception as error:  # Whatever the device's compiler raises is a result.
            verdict = KernelVerdict(f"it did not compile or run: {type(error).__name__}: {str(error).strip()[:2000]}")
        record.write(verdict, lasting=outcome is not None and outcome.compared > 0)
    if outcome is None:
        gc.collect()  # torch_xla's next step would compile the failed graph again if one of its tensors still lived.
    elif not outcome.compared and outcome.fault is None:
        _once(logging.INFO, f"The self-check only compiled and ran {part}: no query of its test data sees a key.")
    return verdict


def described(part: Outline, device: torch.device) -> str:
    """Returns the tiles and the tuned paths of a part's kernels."""
    if part.backend == "flex":
        return ""
    try:
        found = trial.layouts(part, device.type, devices.tpu_chip(device.type))
    except Exception:  # The trial will meet the same error, and report it.
        return "no layout"
    return "; ".join(f"{name} {', '.join(words)}" for name, words in zip(("forward", "backward"), found, strict=False))


@functools.lru_cache(1024)
def _once(level: int, text: str) -> None:
    _log.log(level, "%s", text)
