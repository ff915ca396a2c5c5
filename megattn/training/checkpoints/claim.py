"""Opens the folder of a run's checkpoints, and makes sure that all its hosts, and no other run, can write there."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from megattn.common.errors import InputError
from megattn.training.checkpoints.storage import Folder
from megattn.training.locks import Lease, locked
from megattn.training.runtimes.hosts import Hosts
from megattn.training.schema import RunConfig
from megattn.training.stores import open_store
from megattn.training.writing import remedy

SETTING = "train.checkpoint_dir"
LAST = "last"  # the folder in output_dir for the last state of a run that is not meant to be resumed


def location_of(checkpoint_dir: str | None, output_dir: str) -> str:
    return checkpoint_dir or f"{output_dir}/checkpoints"


class Claim:
    """A run's hold on the folder of its checkpoints. The first process keeps it until `stack` is closed."""

    def __init__(self, config: RunConfig, hosts: Hosts, stack: contextlib.ExitStack) -> None:
        self.location = location_of(config.train.checkpoint_dir, config.output_dir)
        self._lease: Lease | None = None
        try:
            self.root = Folder(*open_store(self.location))
        except (ValueError, ImportError, OSError) as error:
            raise InputError(f"{SETTING} {self.location} cannot be opened: {error}") from None
        hosts.from_first(lambda: self._hold(stack))
        self._check_shared(hosts)

    def confirm(self) -> None:
        """Raises if the folder is no longer this run's."""
        if self._lease is not None:
            self._lease.confirm()

    def _hold(self, stack: contextlib.ExitStack) -> None:
        fs, path = self.root
        with self._writing():
            if isinstance(fs, LocalFileSystem):
                stack.enter_context(locked(Path(path, ".checkpoints.lock"), SETTING))
            else:
                fs.makedirs(path, exist_ok=True)
                self._lease = stack.enter_context(Lease(fs, self.root.file(".lease.json"), self.location, SETTING))

    def _check_shared(self, hosts: Hosts) -> None:
        """Checks that all processes share the folder, so that a mistake shows before the first step.

        Otherwise the run would fail only at its first save.
        """
        fs, probe = self.root.fs, self.root.file(hosts.from_first(lambda: f".probe-{uuid.uuid4().hex}"))
        try:
            with self._writing():
                hosts.from_first(lambda: fs.pipe_file(probe, b"megattn"))
            hidden = hosts.any(not fs.exists(probe))
        finally:
            if hosts.is_first and fs.exists(probe):
                fs.rm_file(probe)
        if hidden:
            raise InputError(f"the hosts do not share {self.location}: set {SETTING} to a bucket or a network disk")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"checkpoints cannot be written to {self.location} ({error}): {remedy(error, SETTING)}"
            raise InputError(message) from None
