"""The peers' best settings and recorded figures, and a small sweep for shapes and chips that have none."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from importlib import resources
from typing import Any

from megattn.bench.jobs import Job, MeasurementError, Setting, Timing, try_each
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.common import imports
from megattn.estimator.kernel import Estimate

PEERS = {"tokamax": "Tokamax", "splash": "Splash"}
_FORWARD_OPTIONS = ("num_stacked_q_heads",)


@functools.cache
def _records() -> dict[str, Any]:
    return json.loads(resources.files("megattn.bench").joinpath("peers.json").read_text())


def recorded_versions() -> str:
    return _records()["versions"]


def installed(peer: str) -> bool:
    return imports.installed("jax" if peer == "splash" else peer)


def record(peer: str, chip: str, work: Workload) -> dict[str, Any] | None:
    """The estimated `ms` and `temp_mb`, and their `setting`, if there are any for just this workload."""
    rows = _records()["rows"]
    return next(
        (row for row in rows if (row["peer"], row["chip"], WORKLOADS[row["workload"]]) == (peer, chip, work)), None
    )


def best(peer: str, chip: str, work: Workload, timed: bool) -> tuple[Estimate | Timing, Setting]:
    """Measures the recorded setting, or else sweeps. Settings that the peer or the compiler refuses drop out."""
    results: list[tuple[Estimate | Timing, Setting]] = []
    errors = []

    def attempt(settings: list[Setting]) -> None:
        outcomes = try_each([Job(work, chip, timed, peer, setting) for setting in settings])
        for outcome, setting in zip(outcomes, settings, strict=True):
            if isinstance(outcome, MeasurementError):
                errors.append(outcome)
            else:
                results.append((outcome, setting))

    known = record(peer, chip, work.with_seed(0))
    settings = [known["setting"]] if known else candidates(peer, chip, work)
    attempt(settings)
    if not results:
        raise errors[0]
    if (mixed := _best_of_each_pass(results)) is not None and mixed not in settings:
        attempt([mixed])
    return min(results, key=lambda result: result[0].ms)


def candidates(peer: str, chip: str, work: Workload) -> list[Setting]:
    """Each setting that was best on some workload, fitted to this shape."""
    rows = [row for row in _records()["rows"] if row["peer"] == peer]
    rows = [row for row in rows if row["chip"] == chip] or [row for row in rows if row["chip"] == "v6e"]
    fitted = (setting for row in rows for setting in _fit(row["setting"], peer, work))
    return list({json.dumps(setting, sort_keys=True): setting for setting in fitted}.values())


def _fit(setting: Setting, peer: str, work: Workload) -> Iterator[Setting]:
    options, group = dict(setting["options"]), work.heads // work.kv_heads
    if "num_stacked_q_heads" in options:
        most = options["num_stacked_q_heads"]
        divisors = [n for n in range(1, group + 1) if group % n == 0]
        options["num_stacked_q_heads"] = min(divisors, key=lambda n: abs(math.log(n / most)))
    blocks = {name: [math.gcd(size, work.length) for size in setting[name]] for name in ("forward", "backward")}
    rows = peer == "tokamax" and work.documents is not None  # it skips across documents only in an unbatched call
    # With the sequence along the lanes, a head that does not fill them wastes none.
    for layout in dict.fromkeys([setting["layout"], "222" if work.head_dim % 128 else "111"]):
        yield {**blocks, "layout": layout, "options": options, "rows": rows}


def _best_of_each_pass(results: list[tuple[Estimate | Timing, Setting]]) -> Setting | None:
    """The fastest setting's backward pass may go better with another's forward pass, and the reverse."""
    layout = min(results, key=lambda result: result[0].ms)[1]["layout"]
    passes = [
        (1e3 * sum(kernel.seconds for _, kernel in report.kernels[::2]), report.ms, setting)
        for report, setting in results
        if isinstance(report, Estimate) and setting["layout"] == layout
    ]
    if not passes:
        return None
    forward, backward = min(passes, key=lambda x: x[0])[2], min(passes, key=lambda x: x[1] - x[0])[2]
    options = {name: value for name, value in backward["options"].items() if name not in _FORWARD_OPTIONS}
    options |= {name: value for name, value in forward["options"].items() if name in _FORWARD_OPTIONS}
    return {**backward, "forward": forward["forward"], "options": options}
