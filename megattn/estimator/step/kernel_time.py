"""Prices the attention kernel from the tiles that it visits, on each chip and for each row's documents."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from megattn.config.schema import MeshConfig, RunConfig
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.schedule import Axis, schedule
from megattn.core.split import Split
from megattn.data.load import load_data
from megattn.estimator.step.costs import FLOAT32_PASSES
from megattn.hardware.chips import StepRates
from megattn.layers.config import AttentionConfig
from megattn.masks import Mask
from megattn.masks.base import on_host
from megattn.training.step import order_of_rows

KINDS = ("data", "one", "web", "long")
_LOG_NORMAL = {"web": (6.05, 1.0), "long": (8.0, 1.3)}  # the mean and the deviation of a length's logarithm
_LEAST_ROWS = 2048  # enough for the slowest row of a step to be typical
_TILE = 256  # queries, as StepRates counts them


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
    """The seconds of both passes of one layer, for an average part of a step."""

    slowest: float  # with every chip waiting for the slowest one
    mean: float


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


class LayerPrices:
    def __init__(self, layer: AttentionConfig, mesh: MeshConfig, length: int, precision: str, rates: StepRates) -> None:
        pieces = context_pieces(mesh, length)
        padded = sum(len(piece) for own in pieces for piece in own)
        self._tile, self._is_ring = math.gcd(_TILE, len(pieces[0][0])), mesh.context_strategy == "ring"
        tiles = schedule(traced_mask(layer, length), Axis.whole(padded, self._tile), Axis.whole(padded, KEY_BLOCK), 0)
        self._tile_of_run, self._runs = np.repeat(np.arange(padded // self._tile), np.diff(tiles.offsets)), tiles.runs

        holder = np.empty(padded // KEY_BLOCK, int)
        for shard, own in enumerate(pieces):
            holder[Axis(own, KEY_BLOCK).edges()[0] // KEY_BLOCK] = shard
        holds = (holder[:, None] == np.arange(len(pieces))).astype(float)  # [key blocks, shards]
        self._asks = holds[self._tile_of_run * self._tile // KEY_BLOCK].T  # [shards, runs]
        self._held_before = np.concatenate([holds[:1] * 0, holds.cumsum(0)])
        is_live = self._visits(np.array([padded])).any(0)
        self._hops = np.union1d([0], np.flatnonzero(is_live))  # A ring skips the others.

        size = (layer.head_size + layer.value_size) / 2
        factor = np.interp(size, (64, 128, 256), rates.by_head_size) * max(size / 256, 1)
        heads = layer.num_attention_heads // mesh.tensor // (mesh.context // len(pieces))
        factor *= heads / _TILE * (FLOAT32_PASSES if precision == "float32" else 1)
        self._per_visit, self._per_call = (
            factor * self._tile * rates.key_block,
            factor * padded / len(pieces) * rates.tile,
        )

    def of_row(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the seconds of both passes, as [context shards, calls of the kernel]."""
        return self._visits(lengths)[:, self._hops] * self._per_visit + self._per_call

    def _visits(self, lengths: np.ndarray) -> np.ndarray:
        """A tile visits the key blocks that its mask allows, from the one in which its first document starts."""
        starts, firsts = np.r_[0, np.cumsum(lengths)], self._tile_of_run * self._tile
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


def shares_of(config: RunConfig, layer: AttentionConfig, documents: Documents, rates: StepRates) -> Shares:
    """The chips of a ring wait for each other at every hop, and all chips wait at every layer's collectives."""
    mesh, slowest, mean = config.mesh, list[float](), list[float]()
    of_row = LayerPrices(layer, mesh, config.data.seq_length, config.train.precision, rates).of_row
    priced = functools.cache(lambda lengths: of_row(np.frombuffer(lengths, np.int64)))
    for rows in documents.steps:
        prices = np.stack([priced(row.astype(np.int64).tobytes()) for row in rows])
        order = order_of_rows(config, mesh.row_shards, rows.__getitem__)
        by_chip = prices[order.reshape(len(order), mesh.row_shards, -1)].sum(2)  # [parts, row shards, shards, calls]
        slowest.append(by_chip.max(2).sum(2).max(1).mean())
        mean.append(by_chip.sum(3).mean())
    return Shares(float(np.mean(slowest)), float(np.mean(mean)))
