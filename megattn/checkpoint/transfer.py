"""Saves tensors in two stages, a snapshot and its transfers, and loads them under any sharding.

torch.distributed.checkpoint decides which process handles each chunk.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megattn.checkpoint.storage import TOKENIZER, TRANSFERS, Chunk, Damaged, Diverged, Folder, write_index
from megattn.common.prefetch import read_ahead
from megattn.parallel.hosts import Hosts

_LEAST_FILE_BYTES = 16 << 20  # A smaller share is not worth a transfer of its own.
_FILE_NAMES = 100_000  # A shard file's number has five digits.
_BYTES_AHEAD = 512 << 20


class Storage:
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


def done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Unwraps the CheckpointException with which torch tells all processes of a failure, and raises the cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|The function definition for SavePlanner")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None


class Snapshot(Storage, dcp.StorageWriter):
    """The parts of the tensors that this process must write. Every process takes one, with no request to the store.

    With `copy`, they are copied to the host at once, so that training may change the tensors before they are written.
    """

    def __init__(self, tensors: dict[str, Tensor], planner: dcp.SavePlanner, *, copy: bool) -> None:
        self._planner, self._copy, self._using_planner = planner, copy, threading.Lock()
        self._shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        self._items: list[dcp.WriteItem] = []
        self._copies: dict[dcp.metadata.MetadataIndex, Tensor] = {}
        with plain_errors():
            dcp.save(dict(tensors), storage_writer=self, planner=planner)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        self._items = plan.items
        if self._copy:
            self._copies = {item.index: self._from_device(item) for item in plan.items}
        return done([])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        pass

    def write(self, folder: Folder, hosts: Hosts, facts: dict[str, Any], tokenizer: bytes | None) -> None:
        """Writes the checkpoint. If it fails on one process, all raise that error."""
        hosts.from_first(folder.begin)
        written = hosts.to_first(lambda: self._write_shards(folder, hosts, facts["step"]))
        chunks = itertools.chain.from_iterable(written)
        hosts.from_first(lambda: _commit(folder, self._shapes, chunks, facts, tokenizer))

    def _write_shards(self, folder: Folder, hosts: Hosts, step: int) -> list[tuple[str, Chunk]]:
        def values(item: dcp.WriteItem) -> Tensor:
            return self._copies.pop(item.index) if self._copy else self._from_device(item)

        def write_file(number: int, items: list[dcp.WriteItem]) -> list[tuple[str, Chunk]]:
            return _write_shard(folder, hosts.index + number * hosts.count, items, values, step)

        folder.fs.makedirs(folder.path, exist_ok=True)
        files = _shares(self._items, min(TRANSFERS, _FILE_NAMES // hosts.count))
        with ThreadPoolExecutor(len(files), "megattn-write") as pool:
            return list(itertools.chain.from_iterable(pool.map(write_file, range(len(files)), files)))

    def _from_device(self, item: dcp.WriteItem) -> Tensor:
        with self._using_planner:
            tensor = self._planner.resolve_data(item)
        return _on_host(tensor, self._copy)


def _on_host(tensor: object, copy: bool = False) -> Tensor:
    assert isinstance(tensor, Tensor) and tensor.dtype == torch.float32
    return tensor.detach().to("cpu", copy=copy).contiguous()


def _write_shard(
    folder: Folder, number: int, items: list[dcp.WriteItem], values: Callable[[dcp.WriteItem], Tensor], step: int | None
) -> list[tuple[str, Chunk]]:
    name, chunks, start = f"shard-{number:05}.bin", [], 0
    with folder.create(name) as file:
        for item in items:
            tensor, box = values(item), _box(item)
            if not tensor.isfinite().all():
                raise Diverged(f"{item.index.fqn} is not finite at step {step}")
            if size := tensor.nbytes:
                file.write(content := tensor.numpy().data.cast("B"))
                chunks.append(
                    (item.index.fqn, Chunk(list(box.offsets), list(box.sizes), name, start, zlib.crc32(content)))
                )
                start += size
    return chunks


def _commit(
    folder: Folder,
    shapes: dict[str, list[int]],
    chunks: Iterable[tuple[str, Chunk]],
    facts: dict[str, Any],
    tokenizer: bytes | None,
) -> None:
    tensors: dict[str, Any] = {name: {"shape": shape, "chunks": []} for name, shape in shapes.items()}
    for name, chunk in chunks:
        tensors[name]["chunks"].append(chunk._asdict())
    for name, tensor in tensors.items():
        if sum(math.prod(chunk["sizes"]) for chunk in tensor["chunks"]) != math.prod(tensor["shape"]):
            raise RuntimeError(f"the shards that were written do not add up to {name}")
    if tokenizer is not None:
        with folder.create(TOKENIZER) as file:
            file.write(tokenizer)
    write_index(folder, facts, tensors)


def _box(item: dcp.WriteItem) -> dcp.ChunkStorageMetadata:
    assert item.tensor_data is not None
    return item.tensor_data.chunk


def _shares(items: list[dcp.WriteItem], most: int) -> list[list[dcp.WriteItem]]:
    """Cuts the items into runs of about equal size."""
    starts = [0, *itertools.accumulate(4 * math.prod(_box(item).sizes) for item in items)]
    share, runs = max(starts[-1] // most + 1, _LEAST_FILE_BYTES), dict[int, list[dcp.WriteItem]]()
    for item, start in zip(items, starts, strict=False):
        runs.setdefault(start // share, []).append(item)
    return list(runs.values()) or [[]]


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
