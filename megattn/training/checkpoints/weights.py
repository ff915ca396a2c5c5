"""Reads a model's weights from a checkpoint, without its optimiser state and without a runtime."""

from __future__ import annotations

import math
import os
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from fsspec.implementations.local import LocalFileSystem

from megattn.common.errors import InputError
from megattn.models.weights import Slab, StoredWeights, row_blocks
from megattn.training.checkpoints.storage import INDEX, Chunk, Folder

_PREFIX = "model."
_MOST_OPEN = 256  # A process may often have only 1,024 files open.


class CheckpointWeights(StoredWeights):
    def __init__(self, folder: Folder, index: dict[str, Any]) -> None:
        self.location, self._folder = str(folder), folder
        tensors = {name.removeprefix(_PREFIX): x for name, x in index["tensors"].items() if name.startswith(_PREFIX)}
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

    def slabs(self, name: str, rows: range) -> Iterator[Slab]:
        for chunk in self._chunks[name]:
            if chunk.offsets[0] < rows.stop and rows.start < chunk.offsets[0] + chunk.sizes[0]:
                yield from self._slabs_of(chunk, name)

    def _slabs_of(self, chunk: Chunk, name: str) -> Iterator[Slab]:
        """Reads all of a chunk, since only all of it has a checksum."""
        row_bytes, checksum = 4 * math.prod(chunk.sizes[1:]), 0
        for block in row_blocks(range(chunk.sizes[0]), chunk.sizes):
            start, stop = (chunk.start + row * row_bytes for row in (block.start, block.stop))
            content = bytearray(self._read(chunk.file, start, stop))
            if len(content) != stop - start:
                raise self._damaged(f"{chunk.file} is cut short at {name}")
            checksum = zlib.crc32(content, checksum)
            values = torch.frombuffer(content, dtype=torch.float32).view(len(block), *chunk.sizes[1:])
            yield Slab((chunk.offsets[0] + block.start, *chunk.offsets[1:]), values)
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
