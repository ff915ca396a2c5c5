"""Times a layer's candidates on the attached TPU, through torch. Only one that passes the self-check gets a time."""

from __future__ import annotations

import dataclasses
import math
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megattn.backends.self_check import trial, verdicts
from megattn.backends.self_check.data import TrialData
from megattn.backends.self_check.gate import SWITCH
from megattn.backends.self_check.outline import Outline
from megattn.bench.trials import best_seconds
from megattn.bench.tuning import LEAST_GAIN, search_tiles
from megattn.common.errors import InputError
from megattn.common.subprocesses import run_each
from megattn.core.tiling import TUNED_PATHS, Tiles, Tiling
from megattn.hardware.devices import start_device

# The measuring process takes one chip, even on a host of a pod, and calls the check itself.
_ENVIRONMENT = {"TPU_VISIBLE_CHIPS": "0", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
_ENVIRONMENT |= {SWITCH: "0"}
_CALLS = 10


class Candidate(NamedTuple):
    tiling: Tiling | None = None
    without: tuple[str, ...] = ()

    def __str__(self) -> str:
        passes = {} if self.tiling is None else vars(self.tiling)
        words = [f"{name} {tiles.query} x {tiles.key} x {tiles.heads}" for name, tiles in passes.items() if tiles]
        off = "every tuned path" if self.without == TUNED_PATHS else " and ".join(self.without)
        return ", ".join(words + [f"without {off}"] * bool(off)) or "the default"


def search(
    part: Outline, ids: np.ndarray, kind: str, chip: str, show: Callable[[Candidate, float | str], None]
) -> tuple[Candidate, dict[Candidate, float]]:
    """Returns the winner, and the milliseconds of both passes for each candidate. One that failed has infinity.

    The search settles the tuned paths first, and then the tiles of each pass.
    """
    times: dict[Candidate, float] = {}
    with tempfile.TemporaryDirectory(prefix="megattn-tune-") as folder:
        (task := Path(folder, "task")).write_bytes(pickle.dumps((part, ids)))

        def measure(candidates: list[Candidate]) -> list[float]:
            new = {verdicts.as_text(*each): each for each in candidates if each not in times}
            for name, result in run_each(f"{__name__}:time_one", list(new), str(task), kind, environment=_ENVIRONMENT):
                times[new[name]] = result["ms"] if result["passed"] else math.inf
                show(new[name], result["ms"] if result["passed"] else result["error"])
            return [times[each] for each in candidates]

        def best() -> Candidate:
            fastest = min(times, key=times.__getitem__)
            return fastest if times[fastest] < (1 - LEAST_GAIN) * times[Candidate()] else Candidate()

        def tune_tiles(name: str, start: Candidate) -> None:
            def with_tiles(tiles: Tiles | None) -> Candidate:
                own = dataclasses.replace(start.tiling or Tiling(), **{name: tiles})
                return start if tiles is None else start._replace(tiling=own)

            (_, heads, length, _), kv_heads = part.operands.q.shape, part.operands.k.shape[1]
            search_tiles(heads, kv_heads, length, lambda tiles: measure([*map(with_tiles, tiles)]))

        taken = [path for path in TUNED_PATHS if any(path in words for words in trial.layouts(part, "cpu", chip))]
        singly = [Candidate(None, (path,)) for path in taken]
        default, *_ = measure([Candidate(), *singly, *[Candidate(None, TUNED_PATHS)] * bool(taken)])
        measure([Candidate(None, tuple(each.without[0] for each in singly if times[each] < default))])
        if "gathering" not in taken or "gathering" in best().without:  # Tiles would turn that path off.
            tune_tiles("forward", best())
            tune_tiles("backward", best())
    if times[best()] == math.inf:
        raise InputError(f"no candidate passed the self-check for {part}: train with backend=blockwise")
    return best(), times


def time_one(candidate: str, task: str, kind: str) -> dict[str, Any]:
    """Runs in the measuring process. It checks on the self-check's own documents, and times on the run's."""
    part, ids = pickle.loads(Path(task).read_bytes())
    tiling, without = verdicts.from_text(candidate)
    part, device = part.with_settings(tiling=tiling, without=without), start_device(kind)
    if fault := trial.run(part, device).fault:
        return {"passed": False, "error": fault}
    inputs = TrialData(part)
    rows, q = torch.from_numpy(ids).int(), inputs.call.q
    q_ids, k_ids = (rows[:, tokens.clamp(max=rows.shape[1] - 1)] for tokens in (inputs.queries, inputs.keys))
    inputs.call = inputs.call.with_operands(q_ids=q_ids, k_ids=k_ids)
    d_out = inputs.numbers((*q.shape[:3], inputs.call.v.shape[3]), -3)
    arguments = trial.on_device(inputs, d_out, torch.zeros(q.shape[:3]), device)
    return {"passed": True, "ms": 1e3 * best_seconds(lambda: trial.passes(part, *arguments), kind, _CALLS)[0]}
