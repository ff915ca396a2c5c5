"""What a call costs the host: dispatching a cached one to torch_xla, planning a long one, and how costs grow."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megattn import masks
from megattn.bench.table import Check
from megattn.core.schedule import Axis, cache_clear, schedule
from megattn.formulas.tracing.binding import Binding
from megattn.functional import attention
from megattn.hardware.devices import prepare_xla
from megattn.integrations.calls import Calls
from megattn.masks.queries import with_traced_mods

_LENGTH = 131072


class _Cost(NamedTuple):
    seconds: float
    bytes: int


def measure() -> list[Check]:
    built_in = masks.causal() & masks.window(1023)
    traced = masks.from_mod(lambda b, h, q, kv: (q >= kv) & (q - kv < 1024))
    usual, as_mod, longer = _plan(built_in, _LENGTH), _plan(traced, _LENGTH), _plan(built_in, 10 * _LENGTH)
    checks = [
        Check("A cached call on torch_xla, with segment ids and autograd", _dispatch(), "us", 100),
        Check("What a swap adds to a bare call of SDPA, beside attention() itself", _redirection(0), "us", 50),
        Check("The same in a module with 20 other operations", _redirection(20), "us", 50),
        Check(f"Planning causal and window for {_LENGTH:,} tokens", 1e3 * usual.seconds, "ms", 1000),
        Check("Tracing and planning the same as a mask_mod", 1e3 * as_mod.seconds, "ms", 2000),
        Check("The peak memory of that", as_mod.bytes / 1e6, "MB", 500),
    ]
    growths = {"Planning": (usual, longer), "Blockwise on packed documents": (_blockwise(4096), _blockwise(40960))}
    for name, (small, large) in growths.items():
        checks.append(Check(f"{name}, ten times as long: time", large.seconds / small.seconds, "x", None))
        checks.append(Check(f"{name}, ten times as long: peak memory", large.bytes / small.bytes, "x", None))
    return checks


def _best_time(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, cache_clear, number=1, repeat=3))


def _plan(mask: masks.Mask, length: int) -> _Cost:
    def plan() -> None:
        binding = Binding((1, 32, length, length), torch.device("cpu"), torch.float32)
        schedule(with_traced_mods(mask, binding.mask_mod), Axis.whole(length, 256), Axis.whole(length, 128), 0)

    cache_clear()
    tracemalloc.start()
    plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return _Cost(_best_time(plan), peak)


def _blockwise(length: int) -> _Cost:
    """Forward and backward, on documents of 512 tokens."""
    qkv, ids = [torch.randn(1, n, length, 64, requires_grad=True) for n in (8, 2, 2)], torch.arange(length)[None] // 512

    def attend() -> None:
        torch.autograd.grad(attention(qkv[0], qkv[1], qkv[2], masks.causal(), ids).sum(), qkv)

    with torch.profiler.profile(profile_memory=True) as profile:
        attend()
    events = sorted(profile.events(), key=lambda event: event.time_range.end)
    return _Cost(_best_time(attend), max(itertools.accumulate(event.self_cpu_memory_usage for event in events)))


class _CallsSdpa(nn.Module):
    def forward(self, x: Tensor, operations: int, swapped_by_hand: bool = False) -> Tensor:
        for _ in range(operations):
            x = x.transpose(0, 1)
        if swapped_by_hand:
            return attention(x, x, x, masks.causal())
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def _redirection(operations: int) -> float:
    """Returns microseconds, on the CPU."""
    x, plain, swapped = torch.zeros(1, 1, 4, 8), _CallsSdpa(), _CallsSdpa()
    Calls().apply(swapped, {swapped: {}})  # swap_attention does not look into megattn's own code.
    by_hand, redirected = (
        min(timeit.repeat(functools.partial(module, x, operations, module is plain), number=100, repeat=20))
        for module in (plain, swapped)
    )
    return 1e4 * (redirected - by_hand)


def _dispatch() -> float:
    """The median, in microseconds. The graph is built and never run."""
    prepare_xla(feature="--host")
    import torch_xla

    device, mask = torch_xla.device(), masks.causal()
    q, k, v = (torch.zeros(1, n, 256, 128, dtype=torch.bfloat16).to(device).requires_grad_() for n in (4, 1, 1))
    ids, times = torch.zeros(1, 256, dtype=torch.int32).to(device), []
    for _ in range(2000):
        start = time.perf_counter()
        attention(q, k, v, mask, ids, softcap=50.0, backend="pallas")
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
