"""Runs the checks, and writes each result to the report as soon as it is known."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

from megattn import __version__
from megattn.bench import jobs
from megattn.bench.checkup import short_run
from megattn.bench.checkup.apart import run_each
from megattn.bench.checkup.privacy import anonymous
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.common.errors import InputError
from megattn.estimator.kernel import RATES
from megattn.hardware import versions
from megattn.hardware.chips import CHIPS
from megattn.hardware.environment import attached_tpu

Results = Iterable[tuple[str, dict[str, Any]]]
_CHECKS = "megattn.bench.checkup"
_AS_IT_IS = {"MEGATTN_SELF_CHECK": "0"}  # A fallback would hide the very fault that a row is there to show.


def write_report(path: Path, device: str, backend: str) -> int:
    """Returns the number of checks that failed."""
    ((_, machine),) = run_each(f"{_CHECKS}.machine:describe", [device])
    if machine.get("error", "").startswith("InputError: "):
        raise InputError(machine["error"].removeprefix("InputError: "))
    with path.open("w", encoding="utf-8") as file:
        _write_installation(file)
        if not machine["passed"]:
            return _write_results(file, "Device", [(f"starting device {device}", machine)])
        _say(file, *(f"- {name}: {value}" for name, value in machine["rows"].items()), f"- Back end: {backend}")
        failures = _check(file, machine, backend)
        _say(file, "", f"Checks that failed: {failures}")
    return failures


def _write_installation(file: TextIO) -> None:
    found = versions.installed()
    lines = [f"megattn {__version__}", f"Python {platform.python_version()} on {platform.system()}"]
    lines += [f"{name} {found.get(name, 'is not installed')}" for name in versions.PACKAGES]
    lines += [f"{'PROBLEM' if bad else 'Note'}: {text}" for bad, text in versions.findings(found, attached_tpu())]
    print("# Report of megattn doctor\n", *(f"- {line}" for line in lines), sep="\n", file=file)
    print()


def _check(file: TextIO, machine: dict[str, Any], backend: str) -> int:
    where, small, chip = (machine["kind"], backend), machine["small"], machine["chip"]
    config = "tiny" if small else "small"
    with ThreadPoolExecutor(2) as pool:  # The estimates need only the compiler, so they run beside the features.
        estimates = {name: pool.submit(_kernel_ms, work, chip) for name, work in WORKLOADS.items() if chip in RATES}
        if machine["kind"] == "xla" and chip in RATES and CHIPS[chip].step:
            estimates[config] = pool.submit(short_run.estimated_ms, config, chip, backend, machine["count"])
        features = run_each(f"{_CHECKS}.features:check_feature", machine["features"], *where, environment=_AS_IT_IS)
        failures = _write_results(file, "Errors against float64", features)
        strategies = run_each(
            f"{_CHECKS}.features:check_strategy", machine["strategies"], *where, environment=_AS_IT_IS
        )
        failures += _write_results(file, "Errors on a mesh", strategies)
        if not machine["strategies"]:
            _say(file, "This was not checked, because it needs several devices of torch_xla.")
        names = machine["configs"] if backend in ("auto", "pallas") else ()
        configs = run_each(f"{_CHECKS}.features:check_config", names, machine["kind"])
        failures += _write_results(file, "The self-check of each shipped config's kernels, on one chip", configs)
        if not names:
            _say(file, "This was not checked, because it needs a TPU and the back end pallas.")

    size = ", at a small size that says nothing of a chip" if small else ""
    rows = run_each(f"{_CHECKS}.timings:time_row", list(WORKLOADS), *where, small, environment=_AS_IT_IS)
    failures += _write_results(file, f"The benchmark's rows, forward and backward{size}", _beside(estimates, rows))
    if not estimates:
        _say(file, "", f"There are estimates only for these chips: {', '.join(RATES)}.")
    run = run_each(f"{_CHECKS}.timings:time_training", [config], *where, machine["count"])
    return failures + _write_results(file, f"A training run{size}", _beside(estimates, run))


def _kernel_ms(work: Workload, chip: str) -> float:
    return jobs.estimate(work, chip).ms


def _beside(estimates: dict[str, Future[float]], rows: Results) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, row in rows:
        if name in estimates and "ms" in row:
            try:
                ms = estimates[name].result()
                row["detail"] += f"; the estimate is {ms:.3f} ms, so it took {row['ms'] / ms:.2f} times that"
            except InputError as error:
                row["detail"] += f"; there is no estimate: {anonymous(str(error))}"
        yield name, row


def _write_results(file: TextIO, title: str, results: Results) -> int:
    _say(file, "", f"## {title}", "")
    failures = 0
    for name, result in results:
        detail = anonymous(result["error"]) if "error" in result else result["detail"]
        _say(file, f"- {'ok' if result['passed'] else 'FAILED'}: {name}: {detail}")
        failures += not result["passed"]
    return failures


def _say(file: TextIO, *lines: str) -> None:
    for stream in (file, None):
        print(*lines, sep="\n", file=stream, flush=True)
