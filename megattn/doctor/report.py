"""Runs the checks, and writes each result to the report as soon as it is known."""

from __future__ import annotations

import os
import platform
import re
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

from megattn import __version__
from megattn.bench import jobs
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.common.errors import InputError
from megattn.common.subprocesses import run_each
from megattn.doctor import short_run
from megattn.estimator.kernel import RATES
from megattn.hardware import versions
from megattn.hardware.chips import CHIPS
from megattn.hardware.environment import attached_tpu

Results = Iterable[tuple[str, dict[str, Any]]]
_CHECKS = "megattn.doctor"
_AS_IT_IS = {"MEGATTN_SELF_CHECK": "0"}  # A fallback would hide the very fault that a row is there to show.
_PRIVATE_VARIABLES = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH|HOST|ADDR|PROXY|PROJECT|USER|LOGNAME", re.I)
_PATTERNS = (
    r"\w+://\S+",  # URLs
    r"\S+@\S+",  # accounts
    r"(?<![\w.])(?:~|[A-Z]:)?(?:[/\\][^\s/\\'\"]+){2,}",  # absolute paths
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",  # IPv4
    r"(?<![\w:])(?=[0-9a-f:]*(?:::|(?::\w+){7}))[0-9a-f]*:[0-9a-f:]+(?![\w:])",  # IPv6
    r"\b[\w-]+(?:\.[\w-]+)*\.(?:internal|local|svc|com|net|org|io|edu)\b",  # domain names
    r"\b[a-z][\w.-]*(?<!\.py)(?<!\.cc)(?<!\.h)(?<!\.cpp):\d{4,5}\b",  # a host with its port
    r"\bt1v-[\w-]+|\bgke-[\w-]+",  # the names that Cloud TPU and GKE give their hosts
    r"\b(?:hf_|ya29\.|AIza|AKIA|ghp_)[\w.-]{12,}|\bBearer \S+",  # tokens
)
_LONGEST = 600


def write_report(path: Path, device: str, backend: str) -> int:
    """Returns the number of checks that failed."""
    ((_, machine),) = run_each(f"{_CHECKS}.features:describe", [device])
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


def anonymous(text: str) -> str:
    values = [socket.gethostname(), *(value for name, value in os.environ.items() if _PRIVATE_VARIABLES.search(name))]
    words = {word for value in values for word in (value, *value.split(",")) if len(word) > 1 and not word.isdigit()}
    known = [rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])" for word in sorted(words, key=len, reverse=True)]
    hidden = re.sub("|".join([*_PATTERNS[:3], *known, *_PATTERNS[3:]]), "(hidden)", text[: 10 * _LONGEST])
    return " ".join(hidden.split())[:_LONGEST]
