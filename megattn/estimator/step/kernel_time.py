"""Finds the time of the attention kernels on each chip, for each row's documents.

The kernel estimator runs a few of the rows. All the others are placed among those by the key blocks that they visit.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from megattn.config.schema import MeshConfig, RunConfig
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.schedule import Axis, schedule
from megattn.core.split import Split
from megattn.data.load import load_data
from megattn.layers.config import AttentionConfig
from megattn.masks import Mask
from megattn.masks.base import on_host
from megattn.training.step import order_of_rows

KINDS = ("data", "one", "web", "long")
_LOG_NORMAL = {"web": (6.05, 1.0), "long": (8.0, 1.3)}  # the mean and the deviation of a length's logarithm
_LEAST_ROWS = 2048  # enough for the slowest row of a step to be typical
_SAMPLES = (0.1, 0.3, 0.5, 0.7, 0.9)  # the quantiles of the rows that the kernel estimator runs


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


class Shares(NamedTuple):
    """The key blocks that one layer's tiles visit on a chip, in an average part of a step."""

    slowest: float  # with every chip waiting for the slowest one
    mean: float
    tiles: int  # of queries, counted once for each call of the kernel


class Price(NamedTuple):
    """A kernel's seconds for a tile of 128 queries with a chip's heads, and for each key block that it visits."""

    tile: float
    visit: float


def traced_mask(layer: AttentionConfig, length: int) -> Mask | None:
    """A mask_mod can be planned only once it is traced."""
    mask = layer.build_mask()
    return None if mask is None else on_host(mask, 0, 0, length, length).mask


def context_pieces(mesh: MeshConfig, length: int) -> list[tuple[range, ...]]:
    """Returns the queries of each context shard, padding included. Ulysses splits the heads instead."""
    shards = 1 if mesh.context_strategy == "ulysses" else mesh.context
    if shards == 1:
        return [(range(length + -length % KEY_BLOCK),)]
    split = Split(("x",), (shards,), (), sequence=("x",), balanced=True, chunk_size=mesh.context_chunk_size)
    held = (length + -length % split.length_multiple) // shards
    return [split.balanced_pieces(shard, length, held) for shard in range(shards)]


class Visits:
    def __init__(self, layer: AttentionConfig, mesh: MeshConfig, length: int) -> None:
        pieces = context_pieces(mesh, length)
        padded, self._is_ring = sum(len(piece) for own in pieces for piece in own), mesh.context_strategy == "ring"
        blocks = Axis.whole(padded, KEY_BLOCK)
        tiles = schedule(traced_mask(layer, length), blocks, blocks, 0)
        self._tile_of_run, self._runs = np.repeat(np.arange(padded // KEY_BLOCK), np.diff(tiles.offsets)), tiles.runs

        holder = np.empty(padded // KEY_BLOCK, int)
        for shard, own in enumerate(pieces):
            holder[Axis(own, KEY_BLOCK).edges()[0] // KEY_BLOCK] = shard
        holds = (holder[:, None] == np.arange(len(pieces))).astype(float)  # [key blocks, shards]
        self._asks = holds[self._tile_of_run].T  # [shards, runs]
        self._held_before = np.concatenate([holds[:1] * 0, holds.cumsum(0)])
        is_live = self._visits(np.array([padded])).any(0)
        self._hops = np.union1d([0], np.flatnonzero(is_live))  # A ring skips the others.
        self.tiles = padded // KEY_BLOCK // len(pieces) * len(self._hops)  # of one row on one chip

    def of_row(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the key blocks that are visited, as [context shards, calls of the kernel]."""
        return self._visits(lengths)[:, self._hops]

    def _visits(self, lengths: np.ndarray) -> np.ndarray:
        """A tile visits the key blocks that its mask allows, from the one in which its first document starts."""
        starts, firsts = np.r_[0, np.cumsum(lengths)], self._tile_of_run * KEY_BLOCK
        first_block = starts[np.searchsorted(starts, firsts, side="right") - 1] // KEY_BLOCK
        stop = np.where(firsts < starts[-1], self._runs[:, 1], 0)
        start = np.minimum(np.maximum(self._runs[:, 0], first_block), stop)
        visits: np.ndarray = self._asks @ (
            self._held_before[stop] - self._held_before[start]
        )  # [queries', keys' shard]
        if not self._is_ring:
            return visits.sum(1, keepdims=True)
        shards = np.arange(len(visits))
        return np.take_along_axis(visits, (shards[:, None] - shards) % len(visits), 1)


def shares_of(config: RunConfig, layer: AttentionConfig, documents: Documents) -> Shares:
    """The chips of a ring wait for each other at every hop, and all chips wait at every layer's collectives."""
    mesh, slowest, mean = config.mesh, list[float](), list[float]()
    visits = Visits(layer, mesh, config.data.seq_length)
    counted = functools.cache(lambda lengths: visits.of_row(np.frombuffer(lengths, np.int64)))
    for rows in documents.steps:
        counts = np.stack([counted(row.astype(np.int64).tobytes()) for row in rows])
        order = order_of_rows(config, mesh.row_shards, rows.__getitem__)
        by_chip = counts[order.reshape(len(order), mesh.row_shards, -1)].sum(2)  # [parts, row shards, shards, calls]
        slowest.append(by_chip.max(2).sum(2).max(1).mean())
        mean.append(by_chip.sum(3).mean())
    tiles = visits.tiles * config.train.microbatch_size // mesh.row_shards
    return Shares(float(np.mean(slowest)), float(np.mean(mean)), tiles)


def sample_rows(config: RunConfig, layer: AttentionConfig, documents: Documents) -> np.ndarray:
    """Returns the segment ids of the rows for the kernel estimator. They have as many keys as one call of the kernel.

    A context shard's tiles may visit far more or fewer blocks than any whole row's, so both extremes then count too.
    """
    mesh, length = config.mesh, config.data.seq_length
    length = -(-length // mesh.context) if mesh.context_strategy == "ring" else length
    visits = Visits(layer, MeshConfig(), length)
    rows = [np.diff(np.unique(np.r_[0, np.cumsum(row).clip(max=length)])) for step in documents.steps for row in step]
    rows.sort(key=lambda row: visits.of_row(row).item())
    rows = [rows[int(quantile * len(rows))] for quantile in _SAMPLES]
    if mesh.context > 1 and mesh.context_strategy != "ulysses":
        rows += [np.array([length]), np.bincount(np.arange(length) // KEY_BLOCK)]
    by_count = {visits.of_row(row).item(): row for row in rows}
    ids = [np.repeat(np.arange(len(row), dtype=np.int32), row) for row in by_count.values()]
    return np.stack([np.pad(x, (0, length - len(x)), constant_values=-1) for x in ids])


def fitted_prices(layer: AttentionConfig, rows: np.ndarray, seconds: list[dict[str, float]]) -> dict[str, Price]:
    """Fits a line through each kernel's seconds on these rows of segment ids."""
    visits, prices = Visits(layer, MeshConfig(), rows.shape[1]), {}
    counts = np.array([visits.of_row(np.bincount(ids[ids >= 0])).item() for ids in rows])
    for name in seconds[0]:
        times = np.array([each[name] for each in seconds])
        slope = max(np.polyfit(counts, times, 1)[0], 0) if len(rows) > 1 else times[0] / counts[0]
        prices[name] = Price(float(np.mean(times - slope * counts)) / visits.tiles, float(slope))
    return prices
