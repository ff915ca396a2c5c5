"""Reads and writes one checkpoint, as a storage layer for torch.distributed.checkpoint.

torch's own storage layer pickles its index, and unpickling can run code. Here each process writes raw little-endian
tensors into one file, and the index is JSON. The index is written last. Until then it has a temporary name, which
marks the folder as unfinished, so that an interrupted save is never confused with a checkpoint that lost its index.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import torch
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megattn.common.errors import InputError
from megattn.training.checkpoints.health import Diverged

FORMAT_VERSION = 1
INDEX = "index.json"
UNFINISHED = f"{INDEX}.partial"
TOKENIZER = "tokenizer.zip"
SHARD = re.compile(r"shard-\d{5}\.bin")


class Damaged(Exception):
    """The stored bytes differ from the bytes that were written. A failure to reach them raises OSError instead."""


class Chunk(NamedTuple):
    """A rectangular piece of one float32 tensor, and the location of its bytes."""

    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    crc32: int


class Folder(NamedTuple):
    fs: AbstractFileSystem
    path: str

    def __str__(self) -> str:
        """Returns the folder as a user would name it in a setting, which in a bucket needs the protocol."""
        return self.path if isinstance(self.fs, LocalFileSystem) else str(self.fs.unstrip_protocol(self.path))

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def child(self, name: str) -> Folder:
        return Folder(self.fs, self.file(name))

    def names(self) -> list[str]:
        """Returns the names in the folder, or none if it is absent. A folder that cannot be listed raises OSError."""
        self.fs.invalidate_cache()
        try:
            paths = [path.rstrip("/") for path in self.fs.ls(self.path, detail=False)]
        except FileNotFoundError:
            return []
        # A bucket may list a folder as an entry of itself.
        return sorted({path.rpartition("/")[2] for path in paths if path != self.path.rstrip("/")})

    def is_link(self) -> bool:
        return isinstance(self.fs, LocalFileSystem) and os.path.islink(self.path)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a file for writing. A local file is synced to the disk when the `with` block ends."""
        with self.fs.open(self.file(name), "wb") as file:
            yield file
            if isinstance(self.fs, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())

    def begin(self) -> None:
        """Makes the folder, and marks it as unfinished."""
        self.fs.makedirs(self.path, exist_ok=True)
        with self.create(UNFINISHED):
            pass
        self._sync_names()

    def commit(self, content: bytes) -> None:
        """Writes the index atomically, which marks the checkpoint as finished."""
        with self.create(UNFINISHED) as file:
            file.write(content)
        self.fs.mv(self.file(UNFINISHED), self.file(INDEX))
        self._sync_names()

    def remove(self) -> None:
        """Removes a checkpoint's own files, and then the folder unless someone has put other files in it.

        The folder is marked as unfinished until its shards are gone, so that a kill halfway leaves no puzzle.
        """
        names = self.names()
        if INDEX in names:
            self.fs.mv(self.file(INDEX), self.file(UNFINISHED))
        for name in names:
            if SHARD.fullmatch(name) or name == TOKENIZER:
                self.fs.rm_file(self.file(name))
        if INDEX in names or UNFINISHED in names:
            self.fs.rm_file(self.file(UNFINISHED))
        if not self.names() and self.fs.exists(self.path):
            self.fs.rm(self.path, recursive=True)

    def _sync_names(self) -> None:
        if isinstance(self.fs, LocalFileSystem) and os.name == "posix":
            for path in (self.path, os.path.dirname(self.path)):
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)


def read_index(folder: Folder) -> dict[str, Any]:
    try:
        index = json.loads(folder.fs.cat_file(folder.file(INDEX)))
        version, checksum = int(index["version"]), index.pop("crc32", None)
    except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise Damaged(f"{INDEX} is not readable as an index") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, but this megattn reads up to {FORMAT_VERSION}: upgrade it"
        )
    if checksum != _checksum(index):
        raise Damaged(f"{INDEX} fails its checksum")
    return dict(index)


class _Storage:
    """The methods that both StorageWriter and StorageReader require, beyond reading and writing."""

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return False  # torch should never pick this layer from a path alone

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans


class Writer(_Storage, dcp.StorageWriter):
    def __init__(self, folder: Folder, process: int, facts: dict[str, Any], tokenizer: bytes | None = None) -> None:
        self._folder, self._file, self._facts = folder, f"shard-{process:05}.bin", facts
        self._tokenizer = tokenizer

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if is_coordinator:  # No process writes a shard before this has returned.
            self._folder.begin()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results, start = [], 0
        self._folder.fs.makedirs(self._folder.path, exist_ok=True)
        with self._folder.create(self._file) as file:
            for item in plan.items:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, Tensor) and tensor.dtype == torch.float32 and item.tensor_data
                tensor, box = tensor.detach().cpu(), item.tensor_data.chunk
                if not tensor.isfinite().all():
                    raise Diverged(f"{item.index.fqn} is not finite at step {self._facts['step']}")
                content = tensor.numpy().tobytes()
                file.write(content)
                chunk = Chunk(list(box.offsets), list(box.sizes), self._file, start, zlib.crc32(content))
                results.append(WriteResult(item.index, len(content), chunk))
                start += len(content)
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        entries: dict[str, Any] = metadata.state_dict_metadata
        tensors: dict[str, Any] = {name: {"shape": list(entry.size), "chunks": []} for name, entry in entries.items()}
        for result in (result for process in results for result in process if result.size_in_bytes):
            tensors[result.index.fqn]["chunks"].append(result.storage_data._asdict())
        for name, tensor in tensors.items():
            if sum(math.prod(chunk["sizes"]) for chunk in tensor["chunks"]) != math.prod(tensor["shape"]):
                raise RuntimeError(f"the shards that were written do not add up to {name}")
        if self._tokenizer is not None:
            with self._folder.create(TOKENIZER) as file:
                file.write(self._tokenizer)
        index = {"version": FORMAT_VERSION, **self._facts, "tensors": tensors}
        self._folder.commit(json.dumps(index | {"crc32": _checksum(index)}).encode())


class Reader(_Storage, dcp.StorageReader):
    def __init__(self, folder: Folder, index: dict[str, Any]) -> None:
        self._folder = folder
        self._shapes = {name: torch.Size(tensor["shape"]) for name, tensor in index["tensors"].items()}
        self._chunks = {
            name: {torch.Size(chunk["offsets"]): Chunk(**chunk) for chunk in tensor["chunks"]}
            for name, tensor in index["tensors"].items()
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def describe(name: str) -> dcp.TensorStorageMetadata:
            boxes = [dcp.ChunkStorageMetadata(at, torch.Size(chunk.sizes)) for at, chunk in self._chunks[name].items()]
            return dcp.TensorStorageMetadata(TensorProperties(torch.float32), self._shapes[name], boxes)

        return dcp.Metadata({name: describe(name) for name in self._shapes})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        read = functools.lru_cache(maxsize=1)(self._read)  # a chunk may serve several of this process's shards
        for item in sorted(plan.items, key=lambda item: (item.storage_index.fqn, item.storage_index.offset)):
            box = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
            target = planner.resolve_tensor(item).detach()
            target.copy_(read(item.storage_index.fqn, item.storage_index.offset)[box])
            planner.commit_tensor(item, target)
        return _done(None)

    def _read(self, name: str, offsets: torch.Size) -> Tensor:
        chunk = self._chunks[name][offsets]
        size = 4 * math.prod(chunk.sizes)
        try:
            content = self._folder.fs.cat_file(self._folder.file(chunk.file), chunk.start, chunk.start + size)
        except FileNotFoundError:
            raise Damaged(f"{chunk.file} is missing") from None
        if len(content) != size or zlib.crc32(content) != chunk.crc32:
            raise Damaged(f"{chunk.file} {'fails its checksum' if len(content) == size else 'is cut short'} at {name}")
        return torch.frombuffer(bytearray(content), dtype=torch.float32).view(chunk.sizes)


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
