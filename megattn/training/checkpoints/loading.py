"""Loads a checkpoint into tensors that may be sharded otherwise than the saved ones."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from megattn.training.ahead import read_ahead
from megattn.training.checkpoints.planning import Storage, done, plain_errors
from megattn.training.checkpoints.storage import TRANSFERS, Chunk, Damaged, Folder

_BYTES_AHEAD = 512 << 20


def load(folder: Folder, index: dict[str, Any], tensors: dict[str, Tensor], planner: dcp.LoadPlanner) -> None:
    with plain_errors():
        dcp.load(dict(tensors), storage_reader=Reader(folder, index), planner=planner)


class Reader(Storage, dcp.StorageReader):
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
        uses: dict[tuple[str, Any], list[dcp.ReadItem]] = {}  # A chunk may serve several of this process's shards.
        for item in sorted(plan.items, key=lambda item: item.storage_index.fqn):
            uses.setdefault((item.storage_index.fqn, item.storage_index.offset), []).append(item)
        wanted = [(name, self._chunks[name][offsets]) for name, offsets in uses]
        with read_ahead(self._read, wanted, threads=TRANSFERS, room=_BYTES_AHEAD, size=_bytes) as chunks:
            for items, chunk in zip(uses.values(), chunks, strict=True):
                for item in items:
                    box = (slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
                    target = planner.resolve_tensor(item).detach()
                    target.copy_(chunk[tuple(box)])
                    planner.commit_tensor(item, target)
        return done(None)

    def _read(self, wanted: tuple[str, Chunk]) -> Tensor:
        (name, chunk), size = wanted, _bytes(wanted)
        try:
            content = self._folder.fs.cat_file(self._folder.file(chunk.file), chunk.start, chunk.start + size)
        except FileNotFoundError:
            raise Damaged(f"{chunk.file} is missing") from None
        if len(content) != size or zlib.crc32(content) != chunk.crc32:
            raise Damaged(f"{chunk.file} {'fails its checksum' if len(content) == size else 'is cut short'} at {name}")
        return torch.frombuffer(bytearray(content), dtype=torch.float32).view(chunk.sizes)


def _bytes(wanted: tuple[str, Chunk]) -> int:
    return 4 * math.prod(wanted[1].sizes)
