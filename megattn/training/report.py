"""Handles everything that a run shows and writes: the progress bar, and the files in `output_dir`."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from megattn.checkpoint.folder import LAST
from megattn.checkpoint.storage import Diverged
from megattn.common.errors import InputError, writing
from megattn.common.locks import locked
from megattn.config.data import MAIN
from megattn.config.loader import dump_config
from megattn.config.schema import RunConfig
from megattn.parallel.hosts import Hosts
from megattn.training.metrics import TRACKER_FILES, Pace, Trackers, Work, check_installed

_CONFIG, _METRICS, _PLOT, _SAMPLE = _FILES = ("resolved.yaml", "metrics.jsonl", "loss.png", "sample.txt")
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class Report:
    """Shows a run's progress and records its metrics.

    The output folder is left alone until a step has succeeded. Only then are an earlier run's files moved aside.

    Only the first process prints and writes. Every process reads each loss, so they all stop if a loss is not finite.
    """

    def __init__(self, config: RunConfig, hosts: Hosts) -> None:
        self._folder, self._config, self._shown = Path(config.output_dir).expanduser(), config, hosts.is_first
        self._hosts = hosts
        hosts.from_first(self._check_writable)
        hosts.from_first(lambda: check_installed(config.train))
        self._pending: dict[str, Tensor | float] = {}
        self._records: list[dict[str, float]] = []
        self._trackers = Trackers(config, self._folder)
        self._claimed = False

    def lock_folder(self, stack: contextlib.ExitStack) -> None:
        """Keeps other runs out of the output folder until `stack` is closed."""
        with _writing(self._folder):
            self._hosts.from_first(lambda: stack.enter_context(locked(self._folder / ".output.lock", "output_dir")))

    @contextlib.contextmanager
    def running(self, done: int, loss: float | None = None) -> Iterator[None]:
        """Shows the progress bar around the training loop.

        `done` is the number of steps completed before it starts, and `loss` is that of the last one, if it is known.
        """
        self._resumed = done > 0
        if self._resumed and self._shown:
            self._records = _read_records(self._folder / _METRICS, done)
            if loss is not None and any(x["step"] == done and x["loss"] != loss for x in self._records):
                self._resumed, self._records = False, []  # The folder holds another run's output.
        total, interval = self._config.train.steps, 0.1 if sys.stderr.isatty() else 10
        self._pace = Pace(time.perf_counter)
        self._bar = tqdm(
            total=total,
            initial=done,
            bar_format=_BAR,
            mininterval=interval,
            dynamic_ncols=True,
            disable=not self._shown,
        )
        with self._bar, self._trackers:
            try:
                yield
            except KeyboardInterrupt:
                self.flush()
                raise
            self.flush()

    def say(self, text: str) -> None:
        if self._shown:
            tqdm.write(_printable(text))

    def add_step(self, step: int, work: Work, **values: Tensor | float) -> None:
        """Queues this step's metrics, and writes those of the previous step.

        A step's values are read from the device only after the next step is launched, so the device never waits for the
        host.
        """
        self.flush()
        speed = self._pace.add_step(work, self._config.train.steps - step)
        self._pending = {"step": step, **values, **work.counts, **speed}

    def add_validation(self, measure: Callable[[], dict[str, dict[str, float]]]) -> None:
        """Records the means that `measure` gives for each set. Its time does not lower the throughput."""
        record = self._read_pending()
        with self._pace.paused():
            sets = measure()
        for key in next(iter(sets.values())):
            record[f"val_{key}"] = statistics.fmean(means[key] for means in sets.values())
            record |= {} if list(sets) == [MAIN] else {f"val_{key}/{name}": means[key] for name, means in sets.items()}
        self._write(record)

    def summarize(self) -> None:
        if not self._records:
            return
        first, last = self._records[0], self._records[-1]
        with _writing(self._folder / _PLOT):
            _plot(self._records, self._folder / _PLOT)
        validation = f", validation loss {last['val_loss']:.3f}" if "val_loss" in last else ""
        if named := {key.partition("/")[2]: value for key, value in last.items() if key.startswith("val_loss/")}:
            validation += f" ({', '.join(f'{name} {value:.3f}' for name, value in named.items())})"
        print(f"Loss {first['loss']:.3f} -> {last['loss']:.3f}{validation}. Metrics and plot are in {self._folder}")

    def add_sample(self, text: str) -> None:
        if not self._shown:
            return
        _replace(self._folder / _SAMPLE, text)
        self.say(f"Sample:\n{text}")

    def flush(self) -> None:
        if self._pending:
            self._write(self._read_pending())

    def _read_pending(self) -> dict[str, float]:
        pending, self._pending = self._pending, {}
        record: Any = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in pending.items()}
        if "max_logits" in record:
            heads, record["max_logit"] = iter(record["max_logits"]), float(np.max(record["max_logits"]))
            layers = self._config.model.layers()
            record["max_logits"] = [[round(next(heads), 3) for _ in range(x.num_attention_heads)] for x in layers]
        return record  # type: ignore[no-any-return]

    def _write(self, record: dict[str, float]) -> None:
        numbers = {name: value for name, value in record.items() if name != "max_logits"}
        for name, value in numbers.items():
            if not math.isfinite(value):
                raise Diverged(f"{name} is {value} at step {record['step']}")
        if not self._shown:
            return
        if not self._claimed:
            self._claim_folder()
            with self._pace.paused():
                self._trackers.start(int(record["step"]), self._resumed)
        self._records.append(record)
        with _writing(self._folder / _METRICS), (self._folder / _METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        by_layer: Any = record.get("max_logits", ())
        self._trackers.log(numbers | {f"max_logit/{number}": max(heads) for number, heads in enumerate(by_layer)})
        self._bar.set_postfix_str(_status(record), False)
        self._bar.update()

    def _check_writable(self) -> None:
        existing = next(path for path in (self._folder, *self._folder.absolute().parents) if os.path.exists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(
                f"output_dir {self._folder} cannot be written, since {existing} is no writable folder: choose another"
            )

    def _claim_folder(self) -> None:
        self._claimed = True
        config = dump_config(self._config)
        if self._resumed:  # drop the records after the checkpoint, because those steps are about to be repeated
            metrics = "".join(json.dumps(record) + "\n" for record in self._records)
            # Under other settings the dropped records will not come back, so a copy of them is kept.
            if self._stored(_METRICS) not in metrics.encode() and self._stored(_CONFIG) != config.encode():
                self._shelve(shutil.copyfile, "Copied", _FILES)
            _replace(self._folder / _METRICS, metrics)
        else:
            own = Path(self._config.train.checkpoint_dir or "").expanduser().resolve()
            last = [] if own == (self._folder / LAST).resolve() else [LAST]
            self._shelve(os.rename, "Moved", (*_FILES, *TRACKER_FILES, *last))
        _replace(self._folder / _CONFIG, config)

    def _stored(self, name: str) -> bytes:
        return path.read_bytes() if (path := self._folder / name).exists() else b""

    def _shelve(self, transfer: Callable[[Path, Path], object], verb: str, names: tuple[str, ...]) -> None:
        if earlier := [path for name in names if (path := self._folder / name).exists()]:
            shelf = next(path for n in itertools.count(1) if not (path := self._folder / "earlier" / str(n)).exists())
            with _writing(shelf):
                shelf.mkdir(parents=True)
                for path in earlier:
                    transfer(path, shelf / path.name)
            self.say(f"{verb} the earlier run's files to {shelf}")


def _status(record: dict[str, float]) -> str:
    parts = [f"{tqdm.format_interval(record['seconds_left'])} left", f"loss {record['loss']:.3f}"]
    parts += [f"{name} {record[name]:.3f}" for name in ("margin", "accuracy") if name in record]
    parts.append(f"{record['tokens_per_second']:,.0f} tokens/s")
    return ", ".join(parts + ([f"MFU {record['mfu']:.1%}"] if "mfu" in record else []))


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return writing(path, "output_dir")


def _printable(text: str) -> str:
    """Replaces what the terminal cannot show, so that neither a sample nor a file's name can send it control codes."""
    shown, encoding = (
        "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text),
        sys.stdout.encoding or "utf-8",
    )
    return shown.encode(encoding, "replace").decode(encoding)


def _replace(path: Path, text: str) -> None:
    """Replaces a file's text atomically, so that a kill or a full disk leaves the old file intact."""
    partial = path.with_name(f"{path.name}.partial")
    with _writing(path):
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def _read_records(path: Path, last_step: int) -> list[dict[str, float]]:
    """Reads the metrics of the steps up to `last_step`.

    The file is absent on a new machine, and a kill may have cut its last line short. Neither is an error.
    """
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if (record := json.loads(line))["step"] <= last_step and "loss" in record:
                records.append(record)
    return records


def _plot(records: list[dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure  # unlike pyplot, Figure needs no display

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    named = [(key, key.partition("/")[2], "o-") for key in records[-1] if key.startswith("val_loss/")]
    for key, label, style in (("loss", "training", "-"), *(named or [("val_loss", "validation", "o-")])):
        if points := [(record["step"], record[key]) for record in records if key in record]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
