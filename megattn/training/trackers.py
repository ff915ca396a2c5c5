"""Sends a run's metrics to TensorBoard and to Weights & Biases, if its config asks for them."""

from __future__ import annotations

import dataclasses
import importlib
import os
import uuid
from pathlib import Path
from typing import Any

from megattn.common.errors import InputError, missing_extra
from megattn.training.schema import RunConfig, TrainConfig
from megattn.training.stores import open_store
from megattn.training.writing import writing

_EVENTS, _RUN_ID = TRACKER_FILES = ("tensorboard", "wandb_id.txt")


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
