"""`megattn bench` compares the kernel with its peers, or runs one of the smaller benchmarks."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from megattn.bench import peers, table
from megattn.bench.rows import measure_row
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.cli.common import choose_chips, make_room
from megattn.common.errors import InputError
from megattn.common.imports import installed
from megattn.estimator.kernel import usual_method
from megattn.hardware.chips import CHIPS
from megattn.hardware.environment import has_tpu

_CHART = Path("runs/bench.png")
_OPTIONS = ("chips", "workloads", "shape", "seed", "estimate", "recorded", "chart")
# Each alternative mode maps to the options that it accepts.
_MODES = {
    "cpu": ("seed",),
    "mods": ("chips", "estimate"),
    "selected": ("chips", "estimate"),
    "decoding": ("chips", "estimate"),
    "trees": ("chips", "estimate"),
    "host": (),
    "precision": (),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--chips", nargs="+", choices=CHIPS, help="default: the attached TPU, or else v5e and v6e")
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all, or none beside --shape")
    add(
        "--shape",
        action="append",
        metavar="KEY=VALUE,...",
        help="a workload of your own, for which the peers' settings are swept; may be repeated. Keys and defaults: "
        "batch=1, heads=32, kv_heads=8, length=8192, head_dim=128, and optionally value_dim, softcap, window, "
        "documents=even|web",
    )
    add("--seed", type=int, default=0, help="of the documents' lengths (default: 0)")
    add("--estimate", action="store_true", help="estimate even if a TPU is attached")
    add("--recorded", action="store_true", help="show the peers' recorded estimates instead of measuring them")
    add("--chart", type=Path, metavar="PNG", help=f"where to draw the chart (default: {_CHART})")
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    add("--check", action="store_true", help="exit with 1 unless every target is shown to be met")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--cpu", action="store_true", help="instead, time the blockwise back end beside torch's SDPA")
    add("--mods", action="store_true", help="instead, compare mask_mods and score_mods with the built-in masks")
    add("--selected", action="store_true", help="instead, compare blocks chosen at run time with causal attention")
    add("--decoding", action="store_true", help="instead, compare decoding with the bandwidth of HBM")
    add("--trees", action="store_true", help="instead, compare a shared prompt with repeating it")
    add("--host", action="store_true", help="instead, time the host's share: dispatch and planning")
    add("--precision", action="store_true", help="instead, measure the error in bfloat16 against float64")


def run(arguments: argparse.Namespace) -> int:
    if arguments.seed < 0:
        raise InputError(f"--seed must be at least 0, got {arguments.seed}")
    if arguments.json:
        make_room(arguments.json)
    mode = next((mode for mode in _MODES if getattr(arguments, mode)), None)
    results, met = _run_tpu(arguments) if mode is None else _run_with_torch(mode, arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(arguments.check and not met)


def _run_with_torch(mode: str, arguments: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    for option in _OPTIONS:
        if getattr(arguments, option) and option not in _MODES[mode]:
            raise InputError(f"--{option} is for the TPU benchmark: leave it out, or leave out --{mode}")
    if not installed("torch"):
        raise InputError(f"--{mode} needs torch, which this environment lacks: run it where megattn is fully installed")
    from megattn.bench import cpu, decoding, host, mod_costs, precision, selection, trees

    if mode == "cpu":
        comparisons = cpu.compare(arguments.seed)
        print(cpu.report(comparisons))
        rows = [dataclasses.asdict(row) | {"met": row.met} for row in comparisons]
        return {"method": "timed", "rows": rows}, all(row.met for row in comparisons)
    if module := {"mods": mod_costs, "selected": selection, "decoding": decoding, "trees": trees}.get(mode):
        timed, compare = has_tpu() and not arguments.estimate, module.compare
        method, checks = "timed" if timed else "estimated", compare(choose_chips(arguments.chips, timed), timed)
    else:
        method, checks = "measured", host.measure() if mode == "host" else precision.measure()
    print(
        table.how_estimated() if method == "estimated" else f"{method.capitalize()} ({table.versions()}).", end="\n\n"
    )
    print(table.report_checks(checks))
    rows = [check._asdict() | {"met": check.met} for check in checks]
    return _method(method) | {"rows": rows}, all(check.met for check in checks)


def _run_tpu(arguments: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    from megattn.bench.chart import draw

    timed, chart = has_tpu() and not arguments.estimate, arguments.chart or _CHART
    if timed and arguments.recorded:
        raise InputError("the recorded figures are estimates, which timings cannot be held against: add --estimate")
    if chart.suffix.lower() != ".png":
        raise InputError(f"--chart must name a .png file, got {chart}")
    workloads, chips = _workloads(arguments), choose_chips(arguments.chips, timed)
    make_room(chart)
    # Mosaic's layout passes overprice the peers, by up to a half.
    recorded = arguments.recorded or (not timed and usual_method() == "layout")

    rows = []
    for chip in chips:
        for name, work in workloads.items():
            print(f"{'Timing' if timed else 'Estimating'} {name} on {chip}", file=sys.stderr, flush=True)
            rows.append(measure_row(name, chip, work, timed, recorded))
    print(table.report(rows))
    draw(rows, chart)
    print(f"The chart is in {chart}", file=sys.stderr)
    about = _method(rows[0].ours.source) | {"versions": table.versions(), "recorded_with": peers.recorded_versions()}
    met = all(row.met and row.lean for row in rows if row.target is not None)
    return about | {"rows": [row.as_json() for row in rows]}, met


def _method(source: str) -> dict[str, Any]:
    return {"method": source, "estimator": usual_method() if source == "estimated" else None}


def _workloads(arguments: argparse.Namespace) -> dict[str, Workload]:
    names = arguments.workloads or ([] if arguments.shape else WORKLOADS)
    chosen = {name: WORKLOADS[name] for name in names} | {text: Workload.parse(text) for text in arguments.shape or []}
    if arguments.seed and not any(work.documents for work in chosen.values()):
        raise InputError(f"--seed {arguments.seed} draws documents, and no chosen workload has any: leave it out")
    return {name: work.with_seed(arguments.seed) for name, work in chosen.items()}
