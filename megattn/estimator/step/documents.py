"""The documents for which a step is estimated. Attention skips the pairs between them, so they decide its time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megattn.training.data import load_data
from megattn.training.schema import RunConfig

KINDS = ("data", "one", "web", "long")
_LOG_NORMAL = {"web": (6.05, 1.0), "long": (8.0, 1.3)}  # the mean and the deviation of a length's logarithm
_LEAST_ROWS = 2048  # enough for the slowest row of a step to be typical


class Documents(NamedTuple):
    description: str
    steps: list[list[np.ndarray]]  # for each step and row, the lengths of its documents


def has_data(config: RunConfig) -> bool:
    return bool(config.data.paths or config.data.is_mixed)


def documents_of(config: RunConfig, kind: str) -> Documents:
    length, size = config.data.seq_length, config.train.batch_size
    if kind == "one":
        return Documents("rows that are one document", [[np.array([length])] * size])
    steps = -(-_LEAST_ROWS // size)
    if kind == "data":
        steps, data = min(steps, config.train.steps), load_data(config).rows
        rows, name = [data.document_lengths(index) for index in range(steps * size)], "the config's own documents"
    else:
        rows, name = _drawn(*_LOG_NORMAL[kind], steps * size, length), f"{kind} documents"
    mean = sum(map(np.sum, rows)) / sum(map(len, rows))
    return Documents(
        f"{name}, of {mean:,.0f} tokens on average", [rows[n * size : (n + 1) * size] for n in range(steps)]
    )


def _drawn(centre: float, spread: float, count: int, length: int) -> list[np.ndarray]:
    """Packs documents end to end, and cuts them where a row ends, as the trainer does."""
    plenty = int(2 * count * length / np.exp(centre)) + 100
    ends = np.cumsum(1 + np.random.default_rng(0).lognormal(centre, spread, plenty).astype(np.int64))
    edges = np.arange(count + 1) * length
    cuts = np.union1d(ends[ends < edges[-1]], edges)
    return np.split(np.diff(cuts), np.searchsorted(cuts, edges[1:-1]))
