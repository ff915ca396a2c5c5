"""The files of one checkpoint.

torch's own storage layer pickles its index, and unpickling can run code. Here each process writes raw little-endian
tensors into its own files, and the index is JSON. The index is written last. Until then it has a temporary name, which
marks the folder as unfinished, so that an interrupted save is never confused with a checkpoint that lost its index.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from megattn.common.errors import InputError

FORMAT_VERSION = 1
TRANSFERS = 8  # the requests that one process has under way at once
INDEX = "index.json"
UNFINISHED = f"{INDEX}.partial"
TOKENIZER = "tokenizer.zip"
SHARD = re.compile(r"shard-\d{5}\.bin")
_BLOCK_BYTES = 32 << 20  # A bucket takes a file block by block, with a request for each.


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
        with self.fs.open(self.file(name), "wb", block_size=_BLOCK_BYTES) as file:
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
        own = [self.file(name) for name in names if SHARD.fullmatch(name) or name == TOKENIZER]
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self.fs.rm_file, own))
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


def write_index(folder: Folder, facts: dict[str, Any], tensors: dict[str, Any]) -> None:
    index = {"version": FORMAT_VERSION, **facts, "tensors": tensors}
    folder.commit(json.dumps(index | {"crc32": _checksum(index)}).encode())


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def __getattr__(name: str) -> Any:
    """Earlier releases had these two classes here."""
    if home := {"Writer": "saving", "Reader": "loading"}.get(name):
        return getattr(importlib.import_module(f"{__package__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
