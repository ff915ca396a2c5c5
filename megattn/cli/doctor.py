"""The command's report. torch loads only after the versions are printed, since a bad pair may stop it."""

from __future__ import annotations

import argparse
import logging
import platform
import time
from logging.handlers import BufferingHandler
from pathlib import Path

from megattn import __version__
from megattn.backends import BACKENDS
from megattn.cli.common import make_room
from megattn.common.errors import InputError
from megattn.hardware import versions
from megattn.hardware.environment import attached_tpu, use_offline_tpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices = ("auto", "cpu", "cuda", "mps", "xla", "tpu")
    parser.add_argument("--device", choices=devices, default="auto", help="xla is torch_xla's, and tpu TorchTPU's")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="the back end to test")
    parser.add_argument("--full", action="store_true", help="test every feature, time the device, and write a report")
    parser.add_argument("--report", type=Path, metavar="FILE", help="where --full writes (default: a new file here)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.report and not arguments.full:
        raise InputError(f"--report {arguments.report} needs --full, which writes the report")
    use_offline_tpu()
    found, chip = versions.installed(), attached_tpu()
    _section("Versions", {"megattn": __version__, "Python": platform.python_version()})
    _rows({name: found.get(name, "not installed") for name in versions.PACKAGES})
    findings = versions.findings(found, chip)
    print("\nKnown problems" + ("" if any(each.is_problem for each in findings) else ": none"))
    for is_problem, text in findings:
        print(f"  {'PROBLEM' if is_problem else 'note'}: {text}", flush=True)

    failures = _test_fully(arguments) if arguments.full else _test(arguments.device, arguments.backend)
    failures += sum(each.is_problem for each in findings)
    print(f"\n{failures} to fix, above." if failures else "\nAll is well.")
    return int(failures > 0)


def _test_fully(arguments: argparse.Namespace) -> int:
    from megattn.doctor.report import write_report

    path = arguments.report or Path(time.strftime("megattn-report-%Y%m%d-%H%M%S.md"))
    make_room(path)
    failures = write_report(path, arguments.device, arguments.backend)
    print(f"\nThe report is in {path}. Nothing was sent anywhere.")
    return failures


def _test(asked: str, backend: str) -> int:
    """The number of trials that failed."""
    from megattn.bench import trials
    from megattn.hardware.devices import choose_device, devices_present, start_device

    present = devices_present(versions.installed(), attached_tpu())
    _section("\nDevices", present)
    device = start_device(choose_device(asked, present))
    reasons = {purpose: f"{choice.backend}, because {choice.reason}" for purpose, choice in trials.choices(device)}
    _section(f"\nThe back end that auto takes on {device}", reasons)
    dtype = trials.dtype_for(device)
    limit, failures = trials.TOLERANCE[dtype], 0
    print(f"\nErrors of back end {backend} on {device} in {dtype}, against the float64 reference (limit {limit:g})")
    for trial in trials.TRIALS:
        fallbacks = BufferingHandler(capacity=100)  # Right numbers that come from a fallback are a fault all the same.
        fallbacks.setLevel(logging.WARNING)
        logging.getLogger("megattn.self_check").addHandler(fallbacks)
        try:
            errors = trials.errors(trial, device, backend)
            passed = all(error <= limit for error in errors.values()) and not fallbacks.buffer
            listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
            detail = ". ".join([listed, *(record.getMessage() for record in fallbacks.buffer)])
        except Exception as error:  # whatever the device's compiler raises is a result
            passed, detail = False, f"{type(error).__name__}: {error}"
        logging.getLogger("megattn.self_check").removeHandler(fallbacks)
        print(f"  {'ok    ' if passed else 'FAILED'}  {trial.name}: {detail}", flush=True)
        failures += not passed
    return failures


def _section(title: str, rows: dict[str, str]) -> None:
    print(title)
    _rows(rows)


def _rows(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"  {name:<14}{value}", flush=True)
