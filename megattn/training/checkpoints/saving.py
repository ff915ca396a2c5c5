"""Saves a checkpoint in two stages: a snapshot that needs the devices, and transfers that need only the store."""

from __future__ import annotations

import itertools
import math
import threading
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megattn.training.checkpoints.health import Diverged
from megattn.training.checkpoints.planning import Storage, done, plain_errors
from megattn.training.checkpoints.storage import TOKENIZER, TRANSFERS, Chunk, Folder, write_index
from megattn.training.runtimes.hosts import Hosts

_LEAST_FILE_BYTES = 16 << 20  # A smaller share is not worth a transfer of its own.
_FILE_NAMES = 100_000  # A shard file's number has five digits.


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


class Writer(Storage, dcp.StorageWriter):
    """Writes a checkpoint in one go and with one file for each process, for a program that calls `dcp.save` itself."""

    def __init__(self, folder: Folder, process: int, facts: dict[str, Any], tokenizer: bytes | None = None) -> None:
        self._folder, self._process, self._facts, self._tokenizer = folder, process, facts, tokenizer

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if is_coordinator:  # No process writes a shard before this has returned.
            self._folder.begin()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        self._folder.fs.makedirs(self._folder.path, exist_ok=True)
        step = self._facts.get("step")
        chunks = _write_shard(
            self._folder, self._process, plan.items, lambda x: _on_host(planner.resolve_data(x)), step
        )
        return done([WriteResult(dcp.metadata.MetadataIndex(name), 0, chunk) for name, chunk in chunks])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        entries: dict[str, Any] = metadata.state_dict_metadata
        shapes = {name: list(entry.size) for name, entry in entries.items()}
        chunks = ((result.index.fqn, result.storage_data) for process in results for result in process)
        _commit(self._folder, shapes, chunks, self._facts, self._tokenizer)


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
