"""Draws the benchmark's results, with one panel for each chip and speeds relative to the best peer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from megattn.bench.peers import PEERS
from megattn.bench.rows import Row
from megattn.estimator.kernel import METHODS, usual_method

_COLOURS = {"megattn": "#1f6fb5", "tokamax": "#e69f00", "splash": "#9a9a9a"}
_BAR = 0.27


def draw(rows: Sequence[Row], path: Path) -> None:
    chips = list(dict.fromkeys(row.chip for row in rows))
    figure = Figure(figsize=(max(7, 1.5 * len(rows) / len(chips)), 0.8 + 3 * len(chips)), layout="constrained")
    for chip, axes in zip(chips, figure.subplots(len(chips), squeeze=False)[:, 0], strict=True):
        _panel(axes, [row for row in rows if row.chip == chip])
    method = (
        "timed on a TPU"
        if rows[0].ours.source == "timed"
        else f"ours estimated from {METHODS[usual_method()]}, not timed"
    )
    figure.suptitle(f"Attention forward and backward, in ms above each bar\n({method})", fontsize=11)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, rows: Sequence[Row]) -> None:
    for place, (kernel, label) in enumerate({"megattn": "megattn", **PEERS}.items(), -1):
        found = [
            (x + place * _BAR, (row.best_peer or row.ours).ms / figure.ms, figure)
            for x, row in enumerate(rows)
            if (figure := {"megattn": row.ours, **row.peers}.get(kernel))
        ]
        if found:
            places, speeds, figures = zip(*found, strict=True)
            note = " (recorded)" if any(figure.source == "recorded" for figure in figures) else ""
            bars = axes.bar(places, speeds, _BAR, color=_COLOURS[kernel], label=label + note)
            axes.bar_label(bars, [f"{figure.ms:.3g}" for figure in figures], fontsize=8)
    axes.set_xticks(range(len(rows)), [row.name.replace(",", "\n") for row in rows])
    axes.set(title=rows[0].chip, ylabel="speed relative to the best peer")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left", fontsize=9)
