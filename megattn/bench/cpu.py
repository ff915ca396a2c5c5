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
from megattn.bench.selection import random_selection
from megattn.bench.workloads import Workload
from megattn.common.tables import markdown
from megattn.core.schedule import cache_clear
from megattn.functional import attention
from megattn.layers.selectors.settings import Selector

HEADS, KV_HEADS, LENGTH, HEAD_DIM = 8, 2, 4096, 64
_DOCUMENT_LENGTHS = (256, 769)  # lengths are drawn uniformly from this range, so they average about 512
_SELECTOR = Selector("moba", 256, 3)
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
    """Times both implementations, on packed documents, on plain causal attention and on selected blocks.

    Our time includes planning from an empty cache. SDPA's time does not include building its boolean mask.
    """
    *qkv, cotangent = _inputs(seed, length)
    ends = np.cumsum(np.random.default_rng(seed).integers(*_DOCUMENT_LENGTHS, length))
    ids = torch.from_numpy(np.searchsorted(ends, np.arange(length), side="right"))[None]
    dense = (ids.mT == ids).tril()

    ours = partial(attention, mask=masks.causal(), backend="blockwise")
    sdpa = partial(scaled_dot_product_attention, enable_gqa=True)
    documents = race([partial(ours, segment_ids=ids), partial(sdpa, attn_mask=dense)], qkv, cotangent)
    causal = race([ours, partial(sdpa, is_causal=True)], qkv, cotangent)
    chosen = _race_selected(seed, 2 * length)
    return [
        Comparison("documents, SDPA with a boolean mask", documents[0], documents[1], 14.0),
        Comparison("causal, SDPA with is_causal", causal[0], causal[1], 1 / 1.1),
        Comparison(f"3 blocks of 256 among {2 * length} tokens, SDPA with is_causal", chosen[0], chosen[1], 2.0),
    ]


def _race_selected(seed: int, length: int) -> list[float]:
    """Each token and KV head chooses its blocks on its own. The last queries are checked against a boolean mask."""
    *qkv, cotangent = _inputs(seed, length)
    work = Workload(1, HEADS, KV_HEADS, length, HEAD_DIM, seed=seed)
    indices, keys = torch.from_numpy(random_selection(work, _SELECTOR)), torch.arange(length)
    ours = partial(attention, mask=masks.causal() & masks.selected(indices, _SELECTOR.block_size), backend="blockwise")
    sdpa = partial(scaled_dot_product_attention, enable_gqa=True)
    seen = (indices[:, :, -64:, :, None] == keys // _SELECTOR.block_size).any(3) & (keys <= keys[-64:, None])
    want = sdpa(qkv[0][:, :, -64:], qkv[1], qkv[2], seen.repeat_interleave(HEADS // KV_HEADS, 1))
    torch.testing.assert_close(ours(*qkv)[:, :, -64:], want, atol=1e-4, rtol=1e-4)
    return race([ours, partial(sdpa, is_causal=True)], qkv, cotangent, must_agree=False)


def _inputs(seed: int, length: int) -> list[Tensor]:
    generator, sizes = torch.Generator().manual_seed(seed), (HEADS, KV_HEADS, KV_HEADS, HEADS)
    return [torch.randn(1, heads, length, HEAD_DIM, generator=generator) for heads in sizes]


def race(
    rivals: Sequence[Callable[..., Tensor]], qkv: Sequence[Tensor], cotangent: Tensor, must_agree: bool = True
) -> list[float]:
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
    if must_agree:
        torch.testing.assert_close(results[0], results[1], atol=1e-4, rtol=1e-4)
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
