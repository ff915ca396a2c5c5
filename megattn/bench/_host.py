"""What a call costs the host: dispatching a cached one to torch_xla, and planning a long one."""

from __future__ import annotations

import os
import statistics
import time
import tracemalloc

import torch

import megattn
from megattn import masks
from megattn._errors import missing_extra
from megattn._offline_env import has_tpu
from megattn._tracing.binding import Binding
from megattn.bench._table import Check
from megattn.schedule import Axis, schedule

_LENGTH = 131072


def measure() -> list[Check]:
    window = masks.from_mod(lambda b, h, q, kv: (q >= kv) & (q - kv < 1024))
    (built_in, _), (traced, megabytes) = _plan(masks.causal() & masks.window(1023)), _plan(window)
    return [
        Check("A cached call on torch_xla, with segment ids and autograd", _dispatch(), "us", 100),
        Check(f"Planning causal and window for {_LENGTH:,} tokens", 1e3 * built_in, "ms", 1000),
        Check("Tracing and planning the same as a mask_mod", 1e3 * traced, "ms", 2000),
        Check("The peak memory of that", megabytes, "MB", 500),
    ]


def _plan(mask: masks.Mask) -> tuple[float, float]:
    def plan() -> float:
        megattn.cache_clear()
        start, binding = time.perf_counter(), Binding((1, 32, _LENGTH, _LENGTH), torch.device("cpu"), torch.float32)
        schedule(mask._bound(binding.mask_mod), Axis.whole(_LENGTH, 256), Axis.whole(_LENGTH, 128), 0)
        return time.perf_counter() - start

    seconds = plan()
    tracemalloc.start()
    plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def _dispatch() -> float:
    """The median, in microseconds. The graph is built and never run."""
    os.environ.setdefault("PJRT_DEVICE", "TPU" if has_tpu() else "CPU")
    try:
        import torch_xla
    except ImportError as error:
        raise missing_extra("--host", "xla", error) from None
    device, mask = torch_xla.device(), masks.causal()
    q, k, v = (torch.zeros(1, n, 256, 128, dtype=torch.bfloat16).to(device).requires_grad_() for n in (4, 1, 1))
    ids, times = torch.zeros(1, 256, dtype=torch.int32).to(device), []
    for _ in range(2000):
        start = time.perf_counter()
        megattn.attention(q, k, v, mask, ids, softcap=50.0, backend="pallas")
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
