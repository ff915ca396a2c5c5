"""The files of one checkpoint, and what its index keeps beside the tensors: the run's recipe and its health."""

from __future__ import annotations

import contextlib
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
RECIPE_VERSION = 1
_SETBACK = 0.5  # in nats per token, above the run's least loss
_RUIN = 1.0  # in nats per token, above the untrained model's loss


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


class Recipe(NamedTuple):
    config: dict[str, Any]  # every key of the run
    inherited: dict[str, Any] | None  # the keys that model.init_from supplied, before the user's own overrode them
    published: dict[str, Any]  # what an export passes on from the Hugging Face model that the weights descend from
    tokenizer_crc32: int | None  # the checksum of the tokenizer's files, or None if it needs no files
    sources: dict[str, int] | None = None  # the checksums of the local folders that the run began from, by their keys

    def stored(self) -> dict[str, Any]:
        return {"version": RECIPE_VERSION, **self._asdict()}

    def read_tokenizer(self, folder: Folder) -> bytes | None:
        """Returns the zip file that holds the tokenizer."""
        if self.tokenizer_crc32 is None:
            return None
        try:
            content: bytes = folder.fs.cat_file(folder.file(TOKENIZER))
        except FileNotFoundError:
            raise Damaged(f"{TOKENIZER} is missing") from None
        if zlib.crc32(content) != self.tokenizer_crc32:
            raise Damaged(f"{TOKENIZER} fails its checksum")
        return content


def recipe_in(index: dict[str, Any], folder: Folder) -> Recipe | None:
    """Returns a checkpoint's recipe, or None if it is from a release that kept none."""
    if (stored := index.get("recipe")) is None:
        return None
    if stored["version"] > RECIPE_VERSION:
        raise InputError(
            f"{folder} has recipe version {stored['version']}, but this megattn reads up to {RECIPE_VERSION}: "
            "upgrade it"
        )
    return Recipe(*map(stored.get, Recipe._fields))


class Diverged(InputError):
    """A loss, a gradient norm or a weight is not finite."""


class Health(NamedTuple):
    """The loss of a checkpoint's own weights on a fixed set of rows, and the losses to compare it with."""

    loss: float
    least: float  # the least such loss in the run so far
    untrained: float
    exploded: bool = False  # whether the weights are huge, and predict no better than a guess

    @property
    def is_good(self) -> bool:
        """A wrong "no" costs only the space of one more checkpoint, so this test is strict."""
        return self.loss <= self.least + _SETBACK and not self.exploded

    @property
    def is_ruined(self) -> bool:
        """Says whether the weights are clearly worse than untrained ones, so that nothing is lost with them."""
        return self.loss > self.untrained + _RUIN or self.exploded
