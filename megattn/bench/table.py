"""Formats the benchmark's results as a Markdown table, with notes on how the figures were obtained."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from megattn.bench.peers import PEERS, recorded_versions
from megattn.bench.rows import Figure, Row
from megattn.common.tables import markdown
from megattn.estimator.kernel import METHODS, usual_method

_HEADER = [
    *("Chip", "Workload", "megattn ms"),
    *(title for name in PEERS.values() for title in (f"{name} ms", f"vs {name}")),
    *("Target", "Of peak", "Temp MB", "Best peer's MB"),
]


class Check(NamedTuple):
    """A measured value, and the upper limit that it should stay within."""

    name: str
    value: float
    unit: str
    most: float | None

    @property
    def met(self) -> bool:
        return self.most is None or self.value <= self.most


def report_checks(checks: Sequence[Check]) -> str:
    def cells(check: Check) -> list[str]:
        target = "-" if check.most is None else f"{check.most:g} {check.unit} {'met' if check.met else 'MISSED'}"
        return [check.name, f"{check.value:.3g} {check.unit}", target]

    return markdown([["What", "Figure", "At most"], *map(cells, checks)])


def versions() -> str:
    found = []
    for package in ("jax", "libtpu", "tokamax"):
        found += [f"{package} {dist.version}" for dist in metadata.distributions(name=package)][:1]
    return ", ".join(found)


def how_estimated() -> str:
    return f"ESTIMATED from {METHODS[usual_method()]}; no TPU ran ({versions()})."


def report(rows: Sequence[Row]) -> str:
    return "\n\n".join([_method(rows), markdown([_HEADER, *map(_cells, rows)]), "\n".join(_notes(rows))])


def _method(rows: Sequence[Row]) -> str:
    if rows[0].ours.source == "timed":
        return f"Forward and backward in bf16, timed on this TPU ({versions()})."
    return f"Forward and backward in bf16. {how_estimated()}"


def _cells(row: Row) -> list[str]:
    cells = [row.chip, row.name, f"{row.ours.ms:.3f}"]
    for peer in PEERS:
        figure = row.peers.get(peer)
        cells += ["-", "-"] if figure is None else [f"{figure.ms:.3f}{_mark(figure)}", f"{row.ratio(peer):.2f}x"]
    verdict = {True: "met", False: "MISSED", None: "not judged"}[row.met]
    cells += ["-" if row.target is None else f"{row.target:g}x {verdict}", f"{row.share_of_peak:.0%}"]
    cells.append(f"{row.ours.temp_mb:.0f}{' MORE' if row.lean is False else ''}")
    return [*cells, "-" if row.best_peer is None else f"{row.best_peer.temp_mb:.0f}{_mark(row.best_peer)}"]


def _mark(figure: Figure) -> str:
    return "*" if figure.source == "recorded" else ""


def _notes(rows: Sequence[Row]) -> list[str]:
    notes = [
        f"Targets are ratios to the best peer, set for {recorded_versions()}.",
        "Peak is the visible pairs' FLOPs at the chip's rated speed. The peers get 64 MiB of VMEM by a compiler flag.",
    ]
    if flags := os.environ.get("LIBTPU_INIT_ARGS", "").strip():
        notes.append(f"These are not default flags: everything was compiled with LIBTPU_INIT_ARGS={flags}")
    if any(_mark(figure) for row in rows for figure in row.peers.values()):
        notes.append(f"(*) A recorded estimate, from {METHODS['compiler']} with {recorded_versions()}.")
    return notes + [
        f"No {PEERS[peer]} figure for {row.name} on {row.chip}: {reason}."
        for row in rows
        for peer, reason in row.absent.items()
    ]
