"""What the kernels gain from blocks that are selected at run time, beside our own causal kernel."""

from __future__ import annotations

import numpy as np

from megattn import masks
from megattn.bench.jobs import Job, measure
from megattn.bench.table import Check
from megattn.bench.workloads import Workload
from megattn.layers.selectors.settings import Selector, random_blocks

WORK, SELECTOR = Workload(heads=16, kv_heads=1, length=65536), Selector("moba", 128, 16)
_SPEEDUPS = {1: {"v5e": 3.5, "v6e": 1.8}, 128: {"v5e": 8.0, "v6e": 8.0}}  # by the queries that share a choice


def random_selection(work: Workload, selector: Selector, query_block: int = 1) -> np.ndarray:
    """Returns indices in which each row, KV head and block of queries chooses on its own."""
    positions = np.arange(0, work.length, query_block)
    positions = np.broadcast_to(positions, (work.batch, work.kv_heads, len(positions)))
    return random_blocks(positions, selector, np.random.default_rng(work.seed))


def job(work: Workload, selector: Selector, query_block: int, chip: str, timed: bool) -> Job:
    indices = random_selection(work, selector, query_block)
    return Job(work, chip, timed, selection=masks.selected(indices, selector.block_size, query_block))


def compare(chips: list[str], timed: bool) -> list[Check]:
    checks = []
    for chip in chips:
        causal = measure(Job(WORK, chip, timed)).ms
        for query_block, speedups in _SPEEDUPS.items():
            share = measure(job(WORK, SELECTOR, query_block, chip, timed)).ms / causal
            name = f"{chip}: 16 blocks of 128 among 65,536 keys, query_block {query_block}, over causal"
            checks.append(Check(name, share, "x", 1 / speedups[chip] if chip in speedups else None))
    return checks
