"""Looks for the mesh, the rows on a chip and the recomputation that make a step fastest.

Each estimate takes seconds, so this does not try every combination. It makes one change at a time, and keeps it if it
helps. The model and the tokens of a step stay as they are, and so do the results, apart from rounding.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from megattn.config.schema import RunConfig
from megattn.models.config import KEEPS, ModelConfig

ROOM = 0.77  # the share of HBM that a quick estimate may fill. The TPU compiler has needed up to 29% more.
_LEAST_GAIN, _LEAST_GAIN_BY_POLICY = 0.01, 0.001  # Keeping more plainly removes matmuls, so a small gain is no noise.
_MOST_CHUNKS, _CHUNK_SIZE = 16, 512  # of the loss, and of the context axis
Changes = dict[str, dict[str, Any]]  # by section and key


class Verdict(NamedTuple):
    seconds: float
    hbm_share: float

    @property
    def fits(self) -> bool:
        return self.hbm_share <= ROOM

    def beats(self, other: Verdict, least_gain: float) -> bool:
        if self.fits and other.fits:
            return self.seconds < (1 - least_gain) * other.seconds
        return self.fits or (not other.fits and self.hbm_share < (1 - _LEAST_GAIN) * other.hbm_share)


def overrides(config: RunConfig, base: RunConfig) -> list[str]:
    """Returns what the search has changed, as the command line takes it."""
    return [
        f"{section}.{key}={'null' if value is None else str(value).lower()}"
        for section in ("mesh", "train", "model")
        for key, value in vars(getattr(config, section)).items()
        if value != getattr(getattr(base, section), key)
    ]


def search(start: RunConfig, judge: Callable[[RunConfig], Verdict]) -> tuple[RunConfig, Verdict]:
    """Returns the best config that it finds. If none fits, that is the one that comes closest."""
    known: dict[tuple[str, ...], Verdict] = {}

    def verdict(config: RunConfig) -> Verdict:
        if (key := tuple(overrides(config, start))) not in known:
            known[key] = judge(config)
        return known[key]

    def candidates(best: RunConfig) -> Iterator[RunConfig]:
        for config in _applied(best, _moves(best)):
            yield config
            if not verdict(config).fits and verdict(config).seconds < verdict(best).seconds:
                savings = {"loss_chunks": _more_chunks(config)}, {"accumulation_steps": _parts(config, 1)}
                yield from _applied(config, [{"train": saving} for saving in savings])

    def is_better(config: RunConfig) -> bool:
        is_policy = (config.mesh, config.train) == (best.mesh, best.train)
        return verdict(config).beats(verdict(best), _LEAST_GAIN_BY_POLICY if is_policy else _LEAST_GAIN)

    best = start
    verdict(start)
    while better := next(filter(is_better, candidates(best)), None):
        best = better
    return best, verdict(best)


def _moves(config: RunConfig) -> Iterator[Changes]:
    mesh, train = config.mesh, config.train
    yield from ({"model": policy} for policy in _policies(config.model))
    for direction in (-1, 1):
        yield {"train": {"accumulation_steps": _parts(config, direction)}}
    for chunks in (max(train.loss_chunks // 4, 1), _more_chunks(config)):
        yield {"train": {"loss_chunks": chunks}}

    if mesh.context > 1:
        for strategy, size in (("ulysses", None), *itertools.product(("ring", "all_gather"), (None, _CHUNK_SIZE))):
            yield {"mesh": {"context_strategy": strategy, "context_chunk_size": size}}
    pairs = [pair for axis in ("data", "tensor", "context") for pair in (("fsdp", axis), (axis, "fsdp"))]
    for giver, taker in [*pairs, ("data", "tensor"), ("data", "context")]:
        if mesh.shape[giver] % 2 == 0:
            shape = mesh.shape | {giver: mesh.shape[giver] // 2, taker: mesh.shape[taker] * 2}
            # A chip keeps its number of tokens, if the batch allows that.
            microbatches = math.gcd(
                train.accumulation_steps, max(train.batch_size // (shape["data"] * shape["fsdp"]), 1)
            )
            split_stream = mesh.sequence_parallel if shape["tensor"] == mesh.tensor else shape["tensor"] > 1
            yield {"mesh": shape | {"sequence_parallel": split_stream}, "train": {"accumulation_steps": microbatches}}


def _policies(model: ModelConfig) -> Iterator[dict[str, bool]]:
    """Keeps one thing more, or one less, or one in place of another, or everything."""
    if not model.recompute:
        yield {"recompute": True, "keep_attention": True}
        return
    kept, others = ([key for key in KEEPS if getattr(model, key) == value] for value in (True, False))
    yield from ({key: True} for key in others)
    yield {"recompute": False} | dict.fromkeys(KEEPS, False)
    yield from ({old: False, new: True} for old in kept for new in others if old != "keep_attention")
    yield from ({key: False} for key in reversed(kept))


def _parts(config: RunConfig, direction: int) -> int:
    """Returns the next smaller or larger number of accumulation steps, or the same one if there is none."""
    rows = config.train.batch_size // config.mesh.row_shards
    counts = [count for count in range(1, rows + 1) if rows % count == 0]
    return counts[min(max(counts.index(config.train.accumulation_steps) + direction, 0), len(counts) - 1)]


def _more_chunks(config: RunConfig) -> int:
    return max(min(4 * config.train.loss_chunks, _MOST_CHUNKS), config.train.loss_chunks)


def _applied(config: RunConfig, moves: Iterable[Changes]) -> Iterator[RunConfig]:
    """Leaves out the moves that the config's own checks refuse."""
    for move in moves:
        try:
            sections = {name: dataclasses.replace(getattr(config, name), **keys) for name, keys in move.items()}
            changed = dataclasses.replace(config, **sections)
        except ValueError:
            continue
        yield changed
