"""Trains the shipped config `selectors` with each selector and with none, and draws the validation losses.

    python scripts/compare_selectors.py FOLDER [NAME ...]

A run that FOLDER already holds is kept. The picture is FOLDER/selectors.png, once all the runs are there.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

SELECTOR = "model.attention.selector"
LEARNED = [f"{SELECTOR}.head_size=32", f"{SELECTOR}.loss_queries=64"]
RUNS = {
    "dense": [f"{SELECTOR}=null"],
    "window": [f"{SELECTOR}=null", "model.attention.window_size=[63,0]"],
    "moba": [],
    "indexer": [f"{SELECTOR}.kind=indexer", *LEARNED],
    "shared_indexer": [f"{SELECTOR}.kind=shared_indexer", *LEARNED],
}


def main(folder: Path, names: list[str]) -> None:
    for name in names or RUNS:
        if not (folder / name / "loss.png").exists():
            overrides = [*RUNS[name], "device=cpu", f"output_dir={folder / name}"]
            subprocess.run([sys.executable, "-m", "megattn", "train", "selectors", *overrides], check=True)
    if not all((folder / name / "loss.png").exists() for name in RUNS):
        return
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in RUNS:
        records = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        steps, losses = zip(*[(each["step"], each["val_loss"]) for each in records if "val_loss" in each], strict=True)
        axes.plot(steps, losses, marker=".", label=f"{name}: {losses[-1]:.3f}")
        print(name, *(f"{loss:.3f}" for loss in losses))
    axes.set(xlabel="step", ylabel="validation loss, in nats for each byte")
    axes.legend()
    figure.savefig(folder / "selectors.png", dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
