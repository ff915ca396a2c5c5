"""Lets the processes that make a call together tell each other what they found."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megattn.hardware import xla_compat

Gather = Callable[[Tensor], Tensor]  # takes this process's row [1, N], and returns the rows of all in one order
_BYTES = 4096  # of one message
_numbers = itertools.count(1)


class Lockstep(NamedTuple):
    """Processes that make the same calls in the same order, and where their user reads what passed."""

    number: int  # It stands for the run in caches, which must not keep its process group alive.
    gather: Gather
    say: Callable[[str], None]


current_run: Lockstep | None = None  # It is global, since autograd may recompute a layer on a thread of its own.


@contextlib.contextmanager
def in_step(gather: Gather, say: Callable[[str], None]) -> Iterator[None]:
    """Declares that all of a run's processes make the calls inside, whether or not a sharding joins them."""
    global current_run
    before, current_run = current_run, Lockstep(next(_numbers), gather, functools.cache(say))
    try:
        yield
    finally:
        current_run = before


def gather_for(device: torch.device, mesh: Any) -> Gather | None:
    """Returns the way to the other processes of a call on this device and DeviceMesh, or None if there are none."""
    if mesh is not None:
        return lambda row: _over_a_mesh(row.to(device), mesh)
    runtime = sys.modules.get("torch_xla.runtime") if device.type == "xla" else None
    return _through_the_chips if runtime and runtime.is_spmd() and runtime.process_count() > 1 else None


def exchange(gather: Gather | None, message: list[Any]) -> list[list[Any]]:
    """Returns every process's message. A message holds plain values, and its texts are cut to fit."""
    message = [x[: _BYTES // 8] if isinstance(x, str) else x for x in message]
    if gather is None:
        return [message]
    text = json.dumps(message, ensure_ascii=False).encode(errors="replace").ljust(_BYTES)
    rows = gather(torch.tensor([list(text)], dtype=torch.int32))
    return [json.loads(bytes(row)) for row in rows.unique_consecutive(dim=0).tolist()]


def _over_a_mesh(rows: Tensor, mesh: Any) -> Tensor:
    for axis in range(mesh.ndim):
        each = [torch.empty_like(rows) for _ in range(mesh.size(axis))]
        dist.all_gather(each, rows, mesh.get_group(axis))
        rows = torch.cat(each)
    return rows.cpu()


def _through_the_chips(row: Tensor) -> Tensor:
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    count = xr.global_runtime_device_count()
    sharding = xs.Mesh(list(range(count)), (count, 1)).get_op_sharding((0, 1))
    shards = [row] * len(xla_compat.local_device_ids())
    return xla_compat.from_local_shards(shards, sharding, (count, row.shape[1])).cpu()
