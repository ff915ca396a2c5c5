"""The settings of the short training run, and the estimate of its step. Neither opens the device."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from megattn.common.errors import InputError

STEPS = 16  # The last step's rate is a mean over ten steps, none of which compiled.


def overrides(kind: str, backend: str, devices: int) -> list[str]:
    """The run trains on Python's standard library, which needs no download."""
    keys = {"device": kind, "model.attention.backend": backend}
    keys |= {"data.tokenizer": "bytes", "data.validation_fraction": "0", "sample.tokens": "0"}
    schedule = {"steps": STEPS, "warmup_steps": 4, "batch_size": 4 * devices, "accumulation_steps": 1}
    keys |= {f"train.{key}": str(value) for key, value in (schedule | {"checkpoint_every": "null"}).items()}
    return [f"{key}={value}" for key, value in keys.items()]


def estimated_ms(config: str, chip: str, backend: str, devices: int) -> float:
    """Returns the quick estimate of `megattn check`."""
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "step.json")
        command = [sys.executable, "-m", "megattn", "check", config, *overrides("xla", backend, devices), "--quick"]
        command += ["--topology", f"{chip}-{devices}", "--documents", "data", "--json", str(figures)]
        environment = os.environ | {"MEGATTN_CACHE": folder}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if not figures.exists():
            raise InputError(done.stderr.strip().rpartition("\n")[2])
        return float(json.loads(figures.read_text())["step_ms"])
