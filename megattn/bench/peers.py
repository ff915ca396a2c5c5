"""Looks up the peers' best settings and recorded figures, and sweeps settings where none are recorded."""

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
    """Returns the recorded row for exactly this peer, chip and workload, or None if there is no such row.

    The row holds the estimated `ms` and `temp_mb`, and the `setting` that achieved them.
    """
    rows = _records()["rows"]
    return next(
        (row for row in rows if (row["peer"], row["chip"], WORKLOADS[row["workload"]]) == (peer, chip, work)), None
    )


def best(peer: str, chip: str, work: Workload, timed: bool) -> tuple[Estimate | Timing, Setting]:
    """Returns a peer's best result on a workload, and the setting that achieved it.

    If a setting is recorded for the workload, only that setting is measured. Otherwise the candidates are swept, and
    those that the peer or the compiler rejects are skipped.
    """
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
    """Returns the settings to sweep: each setting that was best on some recorded workload, adapted to this shape."""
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
    if peer == "tokamax":  # Only a softcap makes it safe to do without a running maximum.
        options.pop("max_logit_const", None)
        options |= {"max_logit_const": 0.0} if work.softcap else {}
    blocks = {name: [math.gcd(size, work.length) for size in setting[name]] for name in ("forward", "backward")}
    # Tokamax skips the tiles between documents only in an unbatched call, so it is called once for each row.
    rows = peer == "tokamax" and work.documents is not None
    # Layout "222" puts the sequence along the lanes, so no lanes are wasted if the head size is no multiple of 128.
    for layout in dict.fromkeys(
        [setting["layout"], "222" if work.head_dim % 128 or (work.value_dim or 0) % 128 else "111"]
    ):
        yield {**blocks, "layout": layout, "options": options, "rows": rows}


def _best_of_each_pass(results: list[tuple[Estimate | Timing, Setting]]) -> Setting | None:
    """Returns a setting that combines the fastest forward pass with the fastest backward pass.

    The two may come from different settings. Only estimates report each pass separately, so timings give None.
    """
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
