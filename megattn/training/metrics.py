"""Counts a step's tokens and FLOPs, times it, and sends the metrics to TensorBoard and Weights & Biases."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megattn.common.errors import InputError, missing_extra, writing
from megattn.common.files import open_store
from megattn.common.imports import load_function
from megattn.config.schema import RunConfig, TrainConfig
from megattn.data.load import Data
from megattn.data.rows import MixedRows
from megattn.hardware.chips import CHIPS
from megattn.hardware.devices import tpu_chip
from megattn.layers.config import AttentionConfig
from megattn.masks.queries import reach
from megattn.models.base import Model
from megattn.training.runtimes.base import Runtime

_SAMPLED_PAIRS = 1 << 20
_RATE_STEPS = 10  # throughput is averaged over several steps, because the device runs behind the host
_COMPILING_STEPS = 2
_EVENTS, _RUN_ID = TRACKER_FILES = ("tensorboard", "wandb_id.txt")


class Work(NamedTuple):
    targets: int  # the tokens that have a loss, or DPO's pairs
    counts: dict[str, int]  # the numbers of tokens, under their names in the metrics
    flops: float
    peak: float | None  # the FLOP/s that all the devices together are rated at, if that is known


def layer_reach(layer: AttentionConfig) -> float:
    """Returns how many earlier keys a query of this layer may see at most. A mask_mod is not looked into."""
    if layer.selector is not None:  # On average, half of a query's own block is still to come.
        return layer.selector.keys - (layer.selector.block_size + 1) / 2
    return reach(replace(layer, mask_mod=None, first_tokens=None).build_mask()) + (layer.first_tokens or 0)


def _visible_shares(layer: AttentionConfig, length: int) -> np.ndarray:
    """Returns the share of the pairs at each distance that a layer computes. A mask_mod is run on a sample of them."""
    distances = torch.arange(int(min(layer_reach(layer) + 1, length)))[:, None]
    if layer.mask_mod is None:
        return np.ones(len(distances))
    shape, random = (len(distances), max(_SAMPLED_PAIRS // len(distances), 1)), torch.Generator().manual_seed(0)
    keys = torch.randint(1 << 40, shape, generator=random) % (length - distances)
    heads = torch.randint(layer.num_attention_heads, shape, generator=random)
    try:
        allowed = load_function("mask_mod", layer.mask_mod)(torch.zeros_like(keys), heads, keys + distances, keys)
        return torch.as_tensor(allowed).cpu().expand(shape).double().mean(1).numpy()
    except (RuntimeError, IndexError, TypeError, ValueError):  # The layer reports what is wrong with a mod.
        return np.ones(len(distances))


class Flops:
    """Counts only the matmuls that the result needs. Padding, masked pairs and recomputation add nothing."""

    def __init__(self, model: Model, length: int) -> None:
        # A weight costs 2 FLOPs for each token in the forward pass, and twice that in the backward pass unless it is
        # frozen. The embedding is only looked up.
        matrices = model.matrices() | {model.head_weight(): 1}
        self._per_token = sum((6 if x.requires_grad else 4) * x.numel() * share for x, share in matrices.items())
        at_distance, pattern = np.zeros(length), model.config.pattern()
        shares = [_visible_shares(layer, length) for layer in pattern]
        for number, layer in enumerate(model.config.layers()):
            own = shares[number % len(pattern)]
            at_distance[: len(own)] += own * 6 * layer.num_attention_heads * (layer.head_size + layer.value_size)
        # Token n of a document has the distances up to n, and a document of n tokens has the tokens before n.
        self._of_attention = np.concatenate([[0], at_distance.cumsum().cumsum()])

    def of(self, lengths: np.ndarray) -> float:
        """Returns the FLOPs of both passes over documents of these lengths."""
        return self._per_token * int(lengths.sum()) + float(self._of_attention[lengths].sum())


class Meter:
    def __init__(self, model: Model, data: Data, runtime: Runtime) -> None:
        self._rows, self._config, self._flops = data.rows, runtime.config, Flops(model, runtime.config.data.seq_length)
        settings = runtime.config.data
        self._target_name = "pairs" if settings.has_preferences else "loss_tokens" if settings.has_conversations else ""
        chip, rated = CHIPS.get(tpu_chip(runtime.device.type) or ""), runtime.config.train.peak_tflops
        each = rated * 1e12 if rated else None if chip is None else chip.flops
        self._peak = None if each is None else each * runtime.config.mesh.size

    def work(self, first: int) -> Work:
        """Describes the step that starts at row `first`, without reading its rows."""
        rows, size = self._rows, self._config.train.batch_size
        pieces = [rows.document_lengths(index) for index in range(first, first + size)]
        lengths, targets = np.concatenate(pieces), rows.count_targets(first, size)
        counts = {"tokens": int(lengths.sum())} | ({self._target_name: targets} if self._target_name else {})
        if isinstance(rows, MixedRows):
            counts |= {f"tokens/{name}": 0 for name in rows.sets}
            for index, piece in enumerate(pieces, first):
                counts[f"tokens/{rows.locate(index)[0]}"] += int(piece.sum())
        return Work(targets, counts, self._flops.of(lengths), self._peak)


class Pace:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start, self._paused = clock, clock(), 0.0
        self._marks = collections.deque([(0, 0.0, 0.0)], _RATE_STEPS + 1)  # tokens, FLOPs and seconds so far, by step
        self._steps, self._since = 0, (0, self._start)  # the step and the time from which the time left is projected

    def add_step(self, work: Work, steps_left: int) -> dict[str, float]:
        """Notes that a step has ended, and returns its metrics."""
        now, (tokens, flops, _) = self._clock(), self._marks[-1]
        self._marks.append((tokens + work.counts["tokens"], flops + work.flops, now - self._start - self._paused))
        count, flops, seconds = (last - first for first, last in zip(self._marks[0], self._marks[-1], strict=True))
        metrics = {"tokens_per_second": round(count / seconds, 1), "tflops_per_second": flops / seconds / 1e12}
        if work.peak is not None:
            metrics["mfu"] = flops / seconds / work.peak

        self._steps += 1
        step, then = self._since
        metrics["seconds_left"] = round((now - then) / (self._steps - step) * steps_left, 1)
        if self._steps <= _COMPILING_STEPS:
            self._since = self._steps, now
        return metrics

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts towards the time left, but not against the throughput."""
        start = self._clock()
        yield
        self._paused += self._clock() - start


def check_installed(settings: TrainConfig) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(settings, key):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise missing_extra(f"train.{key}", package, error) from None


class Trackers:
    """A resumed run continues its earlier curves. Leaving the `with` block closes whatever was started."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._events: Any = None
        self._wandb: Any = None

    def __enter__(self) -> Trackers:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._wandb is not None:
            self._wandb.finish(exit_code=int(kind is not None))
        if self._events is not None:
            with writing(self._folder / _EVENTS, "output_dir"):
                self._events.close()

    def start(self, first_step: int, resumed: bool) -> None:
        if self._config.train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides the steps that a killed run logged after its last checkpoint.
            with writing(self._folder / _EVENTS, "output_dir"):
                self._events = SummaryWriter(self._folder / _EVENTS, purge_step=first_step, flush_secs=10)
        if self._config.train.wandb_project is not None:
            self._start_wandb(self._config.train.wandb_project, resumed)

    def log(self, record: dict[str, float]) -> None:
        if self._events is not None:
            with writing(self._folder / _EVENTS, "output_dir"):
                for name in record.keys() - {"step"}:
                    self._events.add_scalar(name, record[name], record["step"])
        if self._wandb is not None:
            self._wandb.log(record)

    def _wandb_id(self, resumed: bool) -> str:
        """A copy of the id lies with the checkpoints, since a restarted container has lost its output folder."""
        notes = {"output_dir": str(self._folder / _RUN_ID)}
        if self._config.train.checkpoint_dir is not None:
            notes["train.checkpoint_dir"] = f"{self._config.train.checkpoint_dir.rstrip('/')}/.{_RUN_ID}"
        run_id = os.environ.get("WANDB_RUN_ID")
        for setting, url in reversed(notes.items()):
            with writing(url, setting):
                fs, path = open_store(url)
                if resumed and not run_id and fs.exists(path):
                    run_id = fs.cat_file(path).decode().strip()
        run_id = run_id or uuid.uuid4().hex[:12]
        for setting, url in notes.items():
            with writing(url, setting):
                fs, path = open_store(url)
                fs.pipe_file(path, run_id.encode())
        return run_id

    def _start_wandb(self, project: str, resumed: bool) -> None:
        import wandb

        run_id = self._wandb_id(resumed)
        try:
            self._wandb = wandb.init(
                project=project,
                id=run_id,
                resume="allow",
                name=os.environ.get("WANDB_NAME") or self._folder.absolute().name,
                dir=os.environ.get("WANDB_DIR") or self._folder,
                config=dataclasses.asdict(self._config),
                settings=wandb.Settings(console="off"),  # It would otherwise take over the progress bar's terminal.
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"train.wandb_project {project!r} could not be opened ({error}): run `wandb login`, or set "
                "WANDB_MODE=offline"
            ) from None
        # W&B drops a step that does not rise, and a resumed run may repeat some. So ours is a metric like the others.
        self._wandb.define_metric("*", step_metric="step")
