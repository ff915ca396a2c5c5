"""One of megattn's own runs or checkpoints as a pretrained model. Only its weights are read."""

from __future__ import annotations

import math
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from fsspec.implementations.local import LocalFileSystem

from megattn.checkpoint.folder import LAST, is_step_name, step_name, survey
from megattn.checkpoint.pretrained import Pretrained
from megattn.checkpoint.state import with_whole_mappings
from megattn.checkpoint.storage import INDEX, SHARD, UNFINISHED, Chunk, Damaged, Folder, Health, read_index, recipe_in
from megattn.common.errors import InputError
from megattn.common.files import open_store
from megattn.config.loader import read_keys
from megattn.models.config import architecture
from megattn.models.weights import EMBEDDING, StoredWeights, WeightChunk, row_blocks

_RESOLVED = "resolved.yaml"
_PREFIX = "model."
_MOST_OPEN = 256  # A process may often have only 1,024 files open.


class SavedRun(Pretrained):
    """`resolved` is the run's config file. Only a checkpoint that has no recipe needs it."""

    def __init__(self, folder: Folder, resolved: Path | None) -> None:
        self.name, self._folder = str(folder), folder
        try:
            self._index = read_index(folder)
        except Damaged as damage:
            raise self._damaged(damage) from None
        self._recipe = recipe_in(self._index, folder)
        self._run = _config_without_recipe(self._index, resolved) if self._recipe is None else self._recipe.config
        data, model = self._run["data"], architecture(self._run["model"])
        if model.get("transformers") is None:
            model["vocab_size"] = self._index["tensors"][f"model.{EMBEDDING}"]["shape"][0]
        self.keys = {
            "model": model,
            "data": {
                "tokenizer": data["tokenizer"],
                "separator": data["separator"],
                "add_special_tokens": data.get("add_special_tokens", False),
            },
        }
        if "health" in self._index and not Health(**self._index["health"]).is_good:
            self.remark = "Its run may have been diverging when it saved these weights"

    @property
    def identity(self) -> dict[str, Any]:
        return dict(self._index["run"])

    @property
    def origin(self) -> str | None:
        return self._run["model"].get("init_from")  # type: ignore[no-any-return]

    def other_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self._run.items() if key != "model"}

    def published(self) -> dict[str, Any]:
        published = {} if self._recipe is None else self._recipe.published
        longest = max(published.get("max_position_embeddings", 0), self._run["data"]["seq_length"])
        return published | {"max_position_embeddings": longest}

    def open_weights(self, prefix: str = _PREFIX) -> StoredWeights:
        return CheckpointWeights(self._folder, self._index, prefix)

    def packed_tokenizer(self) -> bytes | None:
        try:
            return None if self._recipe is None else self._recipe.read_tokenizer(self._folder)
        except Damaged as damage:
            raise self._damaged(damage) from None

    def _damaged(self, damage: Damaged) -> InputError:
        return InputError(f"{self.name} is damaged ({damage}): restore it from a copy, or name an earlier step")


def find_checkpoint(name: str) -> tuple[Folder, Path | None] | None:
    """Returns the checkpoint that `name` stands for and its run's config file, or None if it is none of megattn's.

    The name is that of one checkpoint, of a folder of checkpoints, or of a run's output folder.
    """
    try:
        folder = Folder(*open_store(name))
    except (ValueError, ImportError) as error:
        raise InputError(f"{name} cannot be opened: {error}") from None
    names = folder.names() if folder.fs.isdir(folder.path) else []
    if INDEX in names or UNFINISHED in names or any(map(SHARD.fullmatch, names)):
        return folder, _config_above(folder)
    if any(map(is_step_name, names)):
        return (newest := _newest(folder)), _config_above(newest)
    if _RESOLVED in names and "config.json" not in names and isinstance(folder.fs, LocalFileSystem):
        root = _checkpoints_of(Path(folder.path))
        if LAST in names and not any(map(is_step_name, root.names())):
            root = folder.child(LAST)
        return _newest(root), Path(folder.path, _RESOLVED)
    if "checkpoints" in names and "config.json" not in names:
        return _newest(folder.child("checkpoints")), None
    return None


def _checkpoints_of(run: Path) -> Folder:
    keys = read_keys(run / _RESOLVED)
    location = keys.get("train", {}).get("checkpoint_dir")
    if location is None:
        location = run / "checkpoints"
    elif "://" not in location:
        # The run may have moved since, or have been started from another working directory.
        then = [os.path.expanduser(path) for path in (location, keys["output_dir"])]
        if os.path.isabs(then[0]) == os.path.isabs(then[1]):
            relative = os.path.relpath(*then)
            is_inside = not relative.startswith(os.pardir)
            if is_inside or (not os.path.isabs(then[0]) and (run / relative).is_dir()):
                location = os.path.normpath(run / relative)
    try:
        return Folder(*open_store(str(location)))
    except (ValueError, ImportError) as error:
        raise InputError(f"{run} keeps its checkpoints in {location}, which cannot be opened: {error}") from None


def _newest(root: Folder) -> Folder:
    """Returns the newest finished checkpoint. If that is unfit, only the user may choose an older one."""
    found = survey(root)
    faults = {step: f"is damaged ({fault})" for step, fault in found.damaged.items()}
    faults |= {saved.step: "was saved after its run had diverged" for saved in found.saved if saved.is_ruined}
    fit = [saved.step for saved in found.saved if not saved.is_ruined]
    if not fit and not faults:
        raise InputError(f"{root} holds no finished checkpoint: let the run reach its first save or its last step")
    newest = root.child(step_name(step := max([*fit, *faults])))
    if step in faults:
        fix = f"to use an earlier one, name {root.child(step_name(fit[-1]))}" if fit else "there is no other"
        raise InputError(f"the newest checkpoint, {newest}, {faults[step]}: {fix}")
    return newest


def _config_above(checkpoint: Folder) -> Path | None:
    path = Path(checkpoint.path).parent
    is_in_a_run = isinstance(checkpoint.fs, LocalFileSystem) and path.name == "checkpoints"
    return resolved if is_in_a_run and (resolved := path.parent / _RESOLVED).is_file() else None


def _config_without_recipe(index: dict[str, Any], resolved: Path | None) -> dict[str, Any]:
    """Rebuilds a run's config from what its checkpoint recorded for resuming, which leaves out the tokenizer."""
    run = with_whole_mappings(index["run"])

    def section(prefix: str) -> dict[str, Any]:
        inside = {key.removeprefix(prefix): value for key, value in run.items() if key.startswith(prefix)}
        return {key: value for key, value in inside.items() if "." not in key and key != "mask"}

    attention = section("model.attention.")
    layers = [section(f"model.layer_pattern.{n}.") for n in range(run["the length of model.layer_pattern"])]
    pattern = [{key: value for key, value in layer.items() if value != attention[key]} for layer in layers]
    config: dict[str, Any] = {"data": {"tokenizer": None, "separator": run["data.separator"]}, "sample": {"tokens": 0}}
    if resolved is not None:
        config = read_keys(resolved)
    split = {key: run[f"data.{key}"] for key in ("seq_length", "validation_fraction")}
    model = section("model.") | {"attention": {"chunk_by_document": False} | attention, "layer_pattern": pattern}
    return config | {"model": model, "data": config["data"] | split}


class CheckpointWeights(StoredWeights):
    def __init__(self, folder: Folder, index: dict[str, Any], prefix: str) -> None:
        self.location, self._folder = str(folder), folder
        tensors = {name.removeprefix(prefix): x for name, x in index["tensors"].items() if name.startswith(prefix)}
        self.shapes = {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
        self._chunks = {name: [Chunk(**chunk) for chunk in tensor["chunks"]] for name, tensor in tensors.items()}
        self._open: dict[str, int] = {}
        needed = {chunk.file for chunks in self._chunks.values() for chunk in chunks}
        for file in sorted(needed.difference(folder.names())):
            raise self._damaged(f"{file} is missing")
        # A run that is still training removes its older checkpoints. A file that is open stays readable.
        for file in needed if isinstance(folder.fs, LocalFileSystem) and len(needed) <= _MOST_OPEN else ():
            self._open[file] = os.open(folder.file(file), os.O_RDONLY)
            weakref.finalize(self, os.close, self._open[file])

    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        for chunk in self._chunks[name]:
            if chunk.offsets[0] < rows.stop and rows.start < chunk.offsets[0] + chunk.sizes[0]:
                yield from self._pieces_of(chunk, name)

    def _pieces_of(self, chunk: Chunk, name: str) -> Iterator[WeightChunk]:
        """Reads all of a chunk, since only all of it has a checksum."""
        row_bytes, checksum = 4 * math.prod(chunk.sizes[1:]), 0
        for block in row_blocks(range(chunk.sizes[0]), chunk.sizes):
            start, stop = (chunk.start + row * row_bytes for row in (block.start, block.stop))
            content = bytearray(self._read(chunk.file, start, stop))
            if len(content) != stop - start:
                raise self._damaged(f"{chunk.file} is cut short at {name}")
            checksum = zlib.crc32(content, checksum)
            values = torch.frombuffer(content, dtype=torch.float32).view(len(block), *chunk.sizes[1:])
            yield WeightChunk((chunk.offsets[0] + block.start, *chunk.offsets[1:]), values)
        if checksum != chunk.crc32:
            raise self._damaged(f"{chunk.file} fails its checksum at {name}")

    def _read(self, file: str, start: int, stop: int) -> bytes:
        if file in self._open:
            return os.pread(self._open[file], stop - start, start)
        try:
            return bytes(self._folder.fs.cat_file(self._folder.file(file), start, stop))
        except FileNotFoundError:
            raise self._damaged(f"{file} is missing") from None

    def _damaged(self, fault: str) -> InputError:
        if not self._open and INDEX not in self._folder.names():
            return InputError(
                f"{self.location} was removed while it was in use, as a run that is still training does with its "
                "older checkpoints: run the command again, or name a copy of one checkpoint"
            )
        return InputError(f"{self.location} is damaged ({fault}): restore it from a copy, or name an earlier step")
