"""The command's report. torch loads only after the versions are printed, since a bad pair may stop it."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from typing import TYPE_CHECKING

from megattn import __version__
from megattn.backends import BACKENDS
from megattn.common.errors import InputError
from megattn.hardware import versions
from megattn.hardware.environment import attached_tpu, use_offline_tpu

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices = ("auto", "cpu", "cuda", "mps", "xla", "tpu")
    parser.add_argument("--device", choices=devices, default="auto", help="xla is torch_xla's, and tpu TorchTPU's")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="the back end to test")


def run(arguments: argparse.Namespace) -> int:
    use_offline_tpu()
    found, chip = versions.installed(), attached_tpu()
    _section("Versions", {"megattn": __version__, "Python": platform.python_version()})
    _rows({name: found.get(name, "not installed") for name in versions.PACKAGES})
    findings = versions.findings(found, chip)
    print("\nKnown problems" + ("" if any(each.is_problem for each in findings) else ": none"))
    for is_problem, text in findings:
        print(f"  {'PROBLEM' if is_problem else 'note'}: {text}", flush=True)

    present = _devices(found, chip)
    _section("\nDevices", present)
    device = _start(next(iter(present)) if arguments.device == "auto" else arguments.device, present)
    failures = _test(device, arguments.backend) + sum(each.is_problem for each in findings)
    print(f"\n{failures} to fix, above." if failures else "\nAll is well.")
    return int(failures > 0)


def _devices(found: versions.Versions, chip: str | None) -> dict[str, str]:
    """By torch's name for each, with the best first."""
    import torch

    present = {}
    if chip is not None and "torch-tpu" in found:
        present["tpu"] = f"TPU {chip}, through TorchTPU"
    if chip is not None and "torch_xla" in found and os.environ.get("PJRT_DEVICE", "TPU") == "TPU":
        present["xla"] = f"TPU {chip}, through torch_xla"
    if torch.cuda.is_available():
        present["cuda"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    if torch.mps.is_available():
        present["mps"] = "Apple GPU"
    present["cpu"] = f"{platform.machine()}, {os.cpu_count()} cores"
    if "torch_xla" in found:
        present.setdefault("xla", "a virtual device on the CPU" + (", as PJRT_DEVICE asks" if chip else ""))
    return present


def _start(name: str, present: dict[str, str]) -> torch.device:
    import torch

    from megattn.hardware.pjrt import prepare_xla

    if name not in present:
        raise InputError(f"--device is {name}, but the devices here are {', '.join(present)}")
    if name == "xla":
        prepare_xla()
        sys.modules["torch_xla"].device()  # the device must exist before the reference runs a backward pass
    return torch.device(name)


def _test(device: torch.device, backend: str) -> int:
    """The number of trials that failed."""
    from megattn.bench import trials

    reasons = {purpose: f"{choice.backend}, because {choice.reason}" for purpose, choice in trials.choices(device)}
    _section(f"\nThe back end that auto takes on {device}", reasons)
    dtype = trials.dtype_for(device)
    limit, failures = trials.TOLERANCE[dtype], 0
    print(f"\nErrors of back end {backend} on {device} in {dtype}, against the float64 reference (limit {limit:g})")
    for trial in trials.TRIALS:
        try:
            errors = trials.errors(trial, device, backend)
            passed = all(error <= limit for error in errors.values())
            detail = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        except Exception as error:  # whatever the device's compiler raises is a result
            passed, detail = False, f"{type(error).__name__}: {error}"
        print(f"  {'ok    ' if passed else 'FAILED'}  {trial.name}: {detail}", flush=True)
        failures += not passed
    return failures


def _section(title: str, rows: dict[str, str]) -> None:
    print(title)
    _rows(rows)


def _rows(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"  {name:<14}{value}", flush=True)
