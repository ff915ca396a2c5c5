"""The folder of a run's checkpoints: claims it for all the run's hosts, and finds out what it holds."""

from __future__ import annotations

import contextlib
import posixpath
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from megattn.checkpoint.storage import INDEX, SHARD, UNFINISHED, Damaged, Folder, Health, Recipe, read_index, recipe_in
from megattn.common.errors import InputError, remedy
from megattn.common.files import open_store
from megattn.common.locks import Lease, locked
from megattn.config.schema import RunConfig
from megattn.parallel.hosts import Hosts

SETTING = "train.checkpoint_dir"
LAST = "last"  # the folder in output_dir for the last state of a run that is not meant to be resumed
START_ANEW = "to start anew, set another output_dir or train.checkpoint_dir"
_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_LIKE_A_CHECKPOINT = re.compile(
    r"(global_)?(step|checkpoint|ckpt|iter)[-_=]?\d+.*|.*\.(pt|pth|ckpt|safetensors|distcp)"
)
_SEARCH_DEPTH = 3  # reaches the shards in SWEEP/RUN/checkpoints/step-N/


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


class Finished(NamedTuple):
    """A finished checkpoint whose index is intact. Its shards are checked only when it is loaded."""

    step: int
    run: dict[str, Any]
    health: Health | None  # Earlier releases recorded none, and their checkpoints count as good.
    recipe: Recipe | None  # Earlier releases recorded none of this either.

    @property
    def is_good(self) -> bool:
        return self.health is None or self.health.is_good

    @property
    def is_ruined(self) -> bool:
        return self.health is not None and self.health.is_ruined


class Findings(NamedTuple):
    saved: list[Finished]  # from the oldest to the newest
    unfinished: set[int]  # the steps whose save or removal was interrupted
    damaged: dict[int, str]  # the steps whose folders are not understood, each with what is wrong
    renamed: dict[str, int]  # the folders that hold a checkpoint under another name, each with its step


def step_name(step: int) -> str:
    return f"step-{step:08}"


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def survey(root: Folder) -> Findings:
    found = Findings([], set(), {}, {})
    for name in root.names():
        folder = root.child(name)
        if match := _STEP.fullmatch(name):
            step = int(match[1])
            try:
                saved = _examine(folder, step)
            except Damaged as damage:
                found.damaged[step] = str(damage)
            else:
                if saved is None:
                    found.unfinished.add(step)
                else:
                    found.saved.append(saved)
        else:
            with contextlib.suppress(Damaged, InputError, OSError):
                found.renamed[name] = read_index(folder)["step"]
    found.saved.sort(key=lambda saved: saved.step)
    return found


def _examine(folder: Folder, step: int) -> Finished | None:
    """Returns the folder's checkpoint, or None if it is provably unfinished. Anything else raises Damaged."""
    names = folder.names()
    if INDEX not in names:
        if UNFINISHED in names or not (names or folder.is_link() or folder.fs.isfile(folder.path)):
            return None
        raise Damaged(f"{INDEX} is missing")
    index = read_index(folder)
    if index["step"] != step:
        raise Damaged(f"it holds step {index['step']}, so its name must be {step_name(index['step'])}")
    health = Health(**index["health"]) if "health" in index else None
    return Finished(step, index["run"], health, recipe_in(index, folder))


def check_nothing_to_resume(root: Folder, found: Findings) -> None:
    """Raises if a folder without checkpoints of its own looks as if the user expects to resume from it."""
    _check_not_one_checkpoint(root, "train.checkpoint_dir")
    for name, step in found.renamed.items():
        raise InputError(
            f"{root.child(name)} holds a checkpoint under another name: "
            f"to resume from it, rename it to {step_name(step)}; {START_ANEW}"
        )
    for name in root.names():
        if _STEP.fullmatch(name):  # It is unfinished, or the survey would have found a checkpoint or damage.
            continue
        inner = _find_shards(root.child(name), _SEARCH_DEPTH)
        if inner is not None and inner.path != root.file(name):
            raise InputError(
                f"{root} has no checkpoint of its own, but contains {inner}: "
                f"to resume from that, set train.checkpoint_dir={_parent(inner)}; {START_ANEW}"
            )
        if inner or _LIKE_A_CHECKPOINT.fullmatch(name):
            raise InputError(
                f"{root.child(name)} looks like a checkpoint, but this run cannot resume from it: "
                f"restore a folder such as {step_name(100)} with its {INDEX}, or move it away; {START_ANEW}"
            )


def _find_shards(folder: Folder, depth: int) -> Folder | None:
    """Returns a folder that holds shards, at most `depth` levels down. It follows links, unlike `walk`."""
    try:
        entries = {entry["name"].rstrip("/"): entry["type"] for entry in folder.fs.ls(folder.path, detail=True)}
    except OSError:
        return None
    entries.pop(folder.path, None)
    if _holds_shards([posixpath.basename(path) for path in entries]):
        return folder
    inner = (Folder(folder.fs, path) for path, kind in sorted(entries.items()) if depth and kind != "file")
    return next(filter(None, (_find_shards(child, depth - 1) for child in inner)), None)


def check_not_above_default(output: Folder) -> None:
    """Raises if `output_dir` names checkpoints, which a run would look for only in its folder `checkpoints`."""
    _check_not_one_checkpoint(output, "output_dir")
    if any(map(_STEP.fullmatch, output.names())):
        raise InputError(
            f"output_dir {output} holds checkpoints itself: "
            f"to resume from them, set train.checkpoint_dir={output}; {START_ANEW}"
        )


def _check_not_one_checkpoint(folder: Folder, setting: str) -> None:
    if _STEP.fullmatch(posixpath.basename(folder.path.rstrip("/"))) or _holds_shards(folder.names()):
        raise InputError(
            f"{setting} {folder} names a single checkpoint: to resume from the newest one, set "
            f"train.checkpoint_dir={_parent(folder)}; "
            "to resume from this one, copy it into an empty folder and name that"
        )


def _parent(folder: Folder) -> Folder:
    return Folder(folder.fs, posixpath.dirname(folder.path.rstrip("/")))


def _holds_shards(names: list[str]) -> bool:
    """Megatron data may have the same names as shards, but each of its files has an .idx."""
    return any(SHARD.fullmatch(name) and name.replace(".bin", ".idx") not in names for name in names)
