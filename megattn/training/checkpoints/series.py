"""Manages a run's checkpoints. Each saved step has a folder, and the run resumes from the newest undamaged one."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import fsspec
from torch import Tensor
from torch.distributed import checkpoint as dcp

from megattn.common.errors import InputError
from megattn.training.checkpoints.state import Progress
from megattn.training.checkpoints.storage import INDEX, Damaged, Folder, Reader, Writer, read_index
from megattn.training.runtimes.base import Runtime
from megattn.training.schema import RunConfig

_NAME = re.compile(r"step-(\d{8,})")
_START_ANEW = "to start anew, set another output_dir or train.checkpoint_dir"


class Checkpoints:
    """Saves, loads and prunes the checkpoints of one run.

    Every process must make the same calls. Only the first process lists and removes folders.
    """

    def __init__(self, config: RunConfig, runtime: Runtime, identity: dict[str, Any]) -> None:
        self.location = config.train.checkpoint_dir or f"{config.output_dir}/checkpoints"
        self._runtime, self._hosts, self._identity = runtime, runtime.hosts, identity
        self._keep, self._steps = config.train.keep_checkpoints, config.train.steps
        self._sound: list[int] = []  # the steps whose checkpoints are complete, and not known to be damaged
        try:
            self._root = Folder(*fsspec.url_to_fs(self.location))
        except (ValueError, ImportError) as error:
            raise InputError(f"train.checkpoint_dir {self.location} cannot be opened: {error}") from None
        if config.train.checkpoint_every or config.train.checkpoint_dir:
            self._check_shared()

    def resume(self, tensors: dict[str, Tensor]) -> Progress:
        """Loads the newest undamaged checkpoint into `tensors`, and returns how far the run had got.

        The run starts over only if there is no finished checkpoint. If all finished checkpoints are damaged, this
        raises.
        """
        self._sound = self._hosts.from_first(self._finished_steps)
        if not self._sound:
            return Progress()
        while self._sound:
            folder = self._folder(self._sound[-1])
            try:
                return self._load(folder, tensors)
            except Damaged as damage:
                self._sound.pop()
                if self._hosts.is_first:
                    print(f"Skipping the damaged checkpoint {folder.path}: {damage}", file=sys.stderr)
        raise InputError(f"every checkpoint in {self.location} is damaged: restore one from a copy; {_START_ANEW}")

    def save(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        """Saves a checkpoint. Older checkpoints are removed only once the new one is complete."""
        folder = self._folder(progress.step)
        writer = Writer(folder, self._hosts.index, {**progress._asdict(), "run": self._identity})
        try:
            with _plain_errors():
                dcp.save(dict(tensors), storage_writer=writer, planner=self._runtime.save_planner())
        except (OSError, InputError) as error:
            with contextlib.suppress(OSError):
                self._hosts.from_first(lambda: self._remove(folder))
            kept = f"the same command resumes from step {self._sound[-1]}" if self._sound else "no earlier one exists"
            raise InputError(f"the checkpoint {folder.path} was not saved ({error}); {kept}") from None
        self._sound = [*self._sound, progress.step][-self._keep :]
        self._hosts.from_first(self._prune)

    def _load(self, folder: Folder, tensors: dict[str, Tensor]) -> Progress:
        index = self._hosts.from_first(lambda: read_index(folder))
        for key, saved in index["run"].items():  # compare the saved keys only, since a later release may add keys
            if (now := self._identity.get(key, saved)) != saved:
                raise InputError(
                    f"{folder.path} is from a run in which {key} was {json.dumps(saved)}, not {json.dumps(now)}: "
                    f"to resume, set it back; {_START_ANEW}"
                )
        if index["step"] > self._steps:
            raise InputError(f"{folder.path} is past train.steps {self._steps}: raise that; {_START_ANEW}")
        with _plain_errors():
            dcp.load(dict(tensors), storage_reader=Reader(folder, index), planner=self._runtime.load_planner())
        return Progress(index["step"], index["rows"])

    def _check_shared(self) -> None:
        """Checks that all processes share the checkpoint folder, so that a mistake shows before the first step.

        Otherwise the run would fail only at its first save.
        """
        fs, name = self._root.fs, self._hosts.from_first(lambda: f".probe-{uuid.uuid4().hex}")

        def write_probe() -> None:
            try:
                fs.makedirs(self._root.path, exist_ok=True)
                fs.pipe_file(self._root.file(name), b"megattn")
            except OSError as error:
                raise InputError(f"checkpoints cannot be written to {self.location}: {error}") from None

        self._hosts.from_first(write_probe)
        hidden = self._hosts.any(not fs.exists(self._root.file(name)))
        self._hosts.from_first(lambda: fs.rm_file(self._root.file(name)))
        if hidden:
            raise InputError(
                f"the hosts do not share {self.location}: set train.checkpoint_dir to a bucket or a network disk"
            )

    def _folder(self, step: int) -> Folder:
        return Folder(self._root.fs, self._root.file(f"step-{step:08}"))

    def _stored_steps(self) -> list[int]:
        fs, path = self._root
        fs.invalidate_cache()
        names = [name.rstrip("/").rpartition("/")[2] for name in fs.ls(path, detail=False)] if fs.exists(path) else []
        return sorted({int(match[1]) for match in map(_NAME.fullmatch, names) if match})

    def _finished_steps(self) -> list[int]:
        return [step for step in self._stored_steps() if self._root.fs.exists(self._folder(step).file(INDEX))]

    def _prune(self) -> None:
        for step in self._stored_steps():
            if step not in self._sound:
                self._remove(self._folder(step))

    @staticmethod
    def _remove(folder: Folder) -> None:
        """Removes a checkpoint's folder.

        The index is removed first, so that a kill halfway leaves a folder that looks unfinished and not damaged.
        """
        for path in (folder.file(INDEX), folder.path):
            if folder.fs.exists(path):
                folder.fs.rm(path, recursive=True)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwraps the CheckpointException with which torch tells all processes of a failure, and raises the cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|The function definition for SavePlanner")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None
