"""Times the blockwise back end against torch's SDPA, forward and backward in float32 on one CPU thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megattn import masks
from megattn.bench.table import markdown
from megattn.core.schedule import cache_clear
from megattn.functional import attention

HEADS, KV_HEADS, LENGTH, HEAD_DIM = 8, 2, 4096, 64
_DOCUMENT_LENGTHS = (256, 769)  # lengths are drawn uniformly from this range, so they average about 512
_ROUNDS = 5


@dataclass(frozen=True)
class Comparison:
    name: str
    blockwise_ms: float
    sdpa_ms: float
    target: float  # the smallest acceptable speed-up over SDPA

    @property
    def met(self) -> bool:
        return self.sdpa_ms / self.blockwise_ms >= self.target


def compare(seed: int, length: int = LENGTH) -> list[Comparison]:
    """Times both implementations, once on packed documents and once on plain causal attention.

    Our time includes planning from an empty cache. SDPA's time does not include building its boolean mask.
    """
    generator, sizes = torch.Generator().manual_seed(seed), (HEADS, KV_HEADS, KV_HEADS, HEADS)
    *qkv, cotangent = (torch.randn(1, heads, length, HEAD_DIM, generator=generator) for heads in sizes)
    ends = np.cumsum(np.random.default_rng(seed).integers(*_DOCUMENT_LENGTHS, length))
    ids = torch.from_numpy(np.searchsorted(ends, np.arange(length), side="right"))[None]
    dense = (ids.mT == ids).tril()

    ours = partial(attention, mask=masks.causal(), backend="blockwise")
    sdpa = partial(scaled_dot_product_attention, enable_gqa=True)
    documents = _race([partial(ours, segment_ids=ids), partial(sdpa, attn_mask=dense)], qkv, cotangent)
    causal = _race([ours, partial(sdpa, is_causal=True)], qkv, cotangent)
    return [
        Comparison("documents, SDPA with a boolean mask", documents[0], documents[1], 8.0),
        Comparison("causal, SDPA with is_causal", causal[0], causal[1], 1 / 1.1),
    ]


def _race(rivals: Sequence[Callable[..., Tensor]], qkv: Sequence[Tensor], cotangent: Tensor) -> list[float]:
    """Returns each rival's best process time in milliseconds.

    The rivals take turns, so that other load on the machine affects them all alike.
    """
    leaves, threads = [x.detach().requires_grad_() for x in qkv], torch.get_num_threads()
    best, results = [float("inf")] * len(rivals), {}
    torch.set_num_threads(1)
    try:
        for _ in range(_ROUNDS):
            for index, attend in enumerate(rivals):
                cache_clear()
                start = time.process_time()
                out = attend(*leaves)
                results[index] = out.detach(), *torch.autograd.grad(out, leaves, cotangent)
                best[index] = min(best[index], 1e3 * (time.process_time() - start))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], results[1], atol=1e-4, rtol=1e-4)  # both must have done the same work
    return best


def report(comparisons: Sequence[Comparison]) -> str:
    method = (
        f"Forward and backward in float32, {HEADS}/{KV_HEADS} heads of {HEAD_DIM}, {LENGTH} tokens, one thread, "
        f"torch {torch.__version__}.\nProcess CPU time, best of {_ROUNDS}, with blockwise's planning included."
    )
    lines = [["Case", "blockwise ms", "SDPA ms", "vs SDPA", "Target"]]
    for row in comparisons:
        times = f"{row.blockwise_ms:.0f}", f"{row.sdpa_ms:.0f}", f"{row.sdpa_ms / row.blockwise_ms:.2f}x"
        lines.append([row.name, *times, f"{row.target:.2g}x {'met' if row.met else 'MISSED'}"])
    return f"{method}\n\n{markdown(lines)}"
