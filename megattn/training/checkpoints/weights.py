"""Reads a model's weights from a checkpoint, without its optimiser state and without a runtime."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from megattn.common.errors import InputError
from megattn.models.weights import Slab, StoredWeights, row_blocks
from megattn.training.checkpoints.storage import Chunk, Folder

_PREFIX = "model."


class CheckpointWeights(StoredWeights):
    def __init__(self, folder: Folder, index: dict[str, Any]) -> None:
        self.location, self._folder = str(folder), folder
        tensors = {name.removeprefix(_PREFIX): x for name, x in index["tensors"].items() if name.startswith(_PREFIX)}
        self.shapes = {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
        self._chunks = {name: [Chunk(**chunk) for chunk in tensor["chunks"]] for name, tensor in tensors.items()}
        needed = {chunk.file for chunks in self._chunks.values() for chunk in chunks}
        for file in sorted(needed.difference(folder.names())):
            raise self._damaged(f"{file} is missing")

    def slabs(self, name: str, rows: range) -> Iterator[Slab]:
        for chunk in self._chunks[name]:
            if chunk.offsets[0] < rows.stop and rows.start < chunk.offsets[0] + chunk.sizes[0]:
                yield from self._slabs_of(chunk, name)

    def _slabs_of(self, chunk: Chunk, name: str) -> Iterator[Slab]:
        """Reads all of a chunk, since only all of it has a checksum."""
        row_bytes, checksum = 4 * math.prod(chunk.sizes[1:]), 0
        for block in row_blocks(range(chunk.sizes[0]), chunk.sizes):
            start, stop = (chunk.start + row * row_bytes for row in (block.start, block.stop))
            content = bytearray(self._folder.fs.cat_file(self._folder.file(chunk.file), start, stop))
            if len(content) != stop - start:
                raise self._damaged(f"{chunk.file} is cut short at {name}")
            checksum = zlib.crc32(content, checksum)
            values = torch.frombuffer(content, dtype=torch.float32).view(len(block), *chunk.sizes[1:])
            yield Slab((chunk.offsets[0] + block.start, *chunk.offsets[1:]), values)
        if checksum != chunk.crc32:
            raise self._damaged(f"{chunk.file} fails its checksum at {name}")

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"{self.location} is damaged ({fault}): restore it from a copy, or name an earlier step")
