"""The scalar-prefetched tables that steer a kernel: static runs from the mask, and key ranges found on the device."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from megattn import masks
from megattn.core.narrowing import KEY_BLOCK, MOST_RANGES, allowed_by_values, key_ranges, shared_documents
from megattn.core.operands import Operands
from megattn.core.schedule import Axis, Schedule, coarsened, schedule
from megattn.masks.by_document import has_gaps
from megattn.masks.mask_mod import first_queries
from megattn.masks.queries import captured_by, varies_by_head
from megattn.pallas.jax_formulas import OUTSIDE_THE_KERNEL, HeldTokens
from megattn.pallas.plan.kernel_config import KernelConfig
from megattn.pallas.plan.slicing import Slicing, choose_slicing
from megattn.pallas.problem import Place, Problem, TokenRanges

SMEM_WORDS = 240 << 10  # of the 256 Ki that a core has
_ALL_RANGES = SMEM_WORDS // 9  # of four words each, which leaves half for the other tables


class Tables(NamedTuple):
    """What a kernel reads from scalar memory. Ranges of keys are counted in key blocks.

    The arrays are flat, since scalar memory pads the rows of any other shape.
    """

    offsets: jax.Array  # per (schedule, query tile): where its runs start, and one more entry for the end
    runs: jax.Array  # per run: start, stop, full_start, full_stop
    schedule_of: jax.Array | None  # per tile of heads, if the mask differs among them
    ranges: jax.Array | None  # per (field, batch row, query tile, run): what documents and captured inputs leave
    range_counts: jax.Array | None  # per (batch row, query tile): the ranges in use, if there may be several
    padding: jax.Array | None  # with segment ids, the bits of `_padding_bits`
    origin: jax.Array | None  # for a shard: its first batch row and head, then the start of each piece of its Place
    scalars: dict[str, jax.Array]  # the small operands by name, such as the seed of dropout


class Plan(NamedTuple):
    tables: Tables
    mask: masks.Mask | None  # the call's mask, narrowed to hide padded keys
    slicing: Slicing  # It serves the runs of every device.
    place: Place  # of the first device; the others' pieces are as many and as long
    held: HeldTokens
    captured: list[jax.Array]  # this device's part of each
    ranges_per_tile: int


def make_plan(problem: Problem, config: KernelConfig, operands: Operands, padded: Operands) -> Plan:
    (batch, _, q_len, _), k_len = padded.q.shape, padded.k.shape[2]
    places = [
        Place(_stretched(queries, q_len), _stretched(keys, k_len))
        for queries, keys in problem.places or [((range(q_len),), (range(k_len),))]
    ]
    mask, index = _without_padding(problem, places), 0 if padded.mesh_position is None else padded.mesh_position[2]
    origin, held = locate(places, padded.mesh_position)
    kinds = problem.settings.captured
    captured = [
        held.take(problem, x, kind.along, config.sheared) for x, kind in zip(padded.captured, kinds, strict=True)
    ]

    narrowed, count = [], 1
    if padded.q_ids is not None and padded.k_ids is not None:
        narrowed.append(shared_documents(padded.q_ids, padded.k_ids, config.block_q, jnp))
    if mask is not None and captured_by(mask):
        rows = jnp.arange(batch, dtype=jnp.int32) + (0 if origin is None else origin[0])
        indices = rows, held.queries.indices().reshape(-1, config.block_q), held.keys.indices().reshape(-1, KEY_BLOCK)
        parts = [x.mT if kind.along == "query" else x for x, kind in zip(captured, kinds, strict=True)]

        def values(place: int) -> jax.Array | None:
            return None if kinds[place].along == "diagonal" else parts[place]

        narrowed.append(allowed_by_values(mask, indices, problem.k_len - problem.q_len, values, OUTSIDE_THE_KERNEL))
        if has_gaps(mask) and "several ranges" not in problem.settings.without:
            count = max(
                min(MOST_RANGES, -(-k_len // (2 * KEY_BLOCK)), _ALL_RANGES // (batch * q_len // config.block_q)), 1
            )
    ranges = counts = None
    if narrowed:
        found = key_ranges(narrowed, count)
        ranges = found.reshape(-1)
        counts = jnp.maximum((found[1] > 0).sum(-1, dtype=jnp.int32), 1).reshape(-1) if count > 1 else None
    clears = operands.q_ids is not None and "clearing" not in problem.settings.without
    padding = _padding_bits(operands, padded) if clears else None

    words = SMEM_WORDS - sum(table.size for table in (ranges, counts, padding) if table is not None)
    offsets, runs, schedule_of = _stack([_schedules(problem, config, mask, place) for place in places], words)
    if offsets[0].size + runs[0].size > words:
        raise ValueError(
            f"the tile tables of {batch} rows of {q_len} queries, in tiles of {config.block_q}, do not fit scalar "
            f"memory: shard the batch or the sequence, or set tiling to query tiles of {2 * config.block_q} or more"
        )
    if captured_by(mask):  # The ranges alone then say which tiles are full.
        runs[..., 2:] = runs[..., :2]

    def own(table: np.ndarray) -> jax.Array:
        flat = table.reshape(len(table), -1).astype(np.int32)
        return jnp.asarray(flat[0]) if len(table) == 1 else jnp.asarray(flat)[index]

    by_head = own(schedule_of) if varies_by_head(mask) else None
    tables = Tables(own(offsets), own(runs), by_head, ranges, counts, padding, origin, padded.scalars())
    slicing = choose_slicing(
        config, runs.reshape(-1, 4), ranges is not None, bool(np.diff(offsets).max() <= 1), count > 1
    )
    return Plan(tables, mask, slicing, places[0], held, captured, count)


def _padding_bits(operands: Operands, padded: Operands) -> jax.Array:
    """Returns bits that say where the caller's ids are negative, packed into int32 words.

    Each batch row has one bit for the whole row, then one for each block of 128 queries, then one for each key block.
    """

    def by_block(ids: jax.Array, length: int) -> jax.Array:
        negative = jnp.pad(ids[:, 0] < 0, [(0, 0), (0, length - ids.shape[2])])
        return negative.reshape(len(ids), -1, KEY_BLOCK).any(2)

    blocks = jnp.hstack([by_block(operands.q_ids, padded.q.shape[2]), by_block(operands.k_ids, padded.k.shape[2])])
    bits = jnp.hstack([blocks.any(1, keepdims=True), blocks]).reshape(-1).astype(jnp.int32)
    words = jnp.pad(bits, (0, -len(bits) % 32)).reshape(-1, 32)
    return (words << jnp.arange(32, dtype=jnp.int32)).sum(1, dtype=jnp.int32)


def _without_padding(problem: Problem, places: list[Place]) -> masks.Mask | None:
    """Returns the call's mask, narrowed to hide padded keys.

    A padded query scores 0 and does no harm, so it is hidden only when a score_mod could make something else of that 0.
    """
    parts = [] if problem.settings.mask is None else [problem.settings.mask]
    if any(place.keys[-1].stop > problem.key_stop for place in places):
        parts.append(masks.prefix(problem.key_stop))
    if problem.settings.score_mod is not None and any(place.queries[-1].stop > problem.query_stop for place in places):
        parts.append(first_queries(problem.query_stop))
    return functools.reduce(operator.and_, parts) if parts else None


def locate(places: list[Place], shard: jax.Array | None) -> tuple[jax.Array | None, HeldTokens]:
    """Returns the table `origin`, and the tokens that this device holds."""
    table = [[piece.start for piece in place.queries + place.keys] for place in places]
    origin = None if shard is None else jnp.concatenate([shard[:2], jnp.array(table, jnp.int32)[shard[2]]])
    starts = iter(table[0] if origin is None or len(places) == 1 else origin[2:])
    sides = (
        TokenRanges(tuple(next(starts) for _ in pieces), tuple(map(len, pieces)), max(x[side][-1].stop for x in places))
        for side, pieces in enumerate(places[0])
    )
    return origin, HeldTokens(*sides)


def _stretched(pieces: tuple[range, ...], length: int) -> tuple[range, ...]:
    """Extends the last piece over the padding."""
    return (*pieces[:-1], range(pieces[-1].start, pieces[-1].stop + length - sum(map(len, pieces))))


def _schedules(problem: Problem, config: KernelConfig, mask: masks.Mask | None, place: Place) -> list[Schedule]:
    """Returns a schedule for each tile's heads, or a single one if all heads share the mask."""
    axes = Axis(place.queries, config.block_q), Axis(place.keys, KEY_BLOCK)
    offset = problem.k_len - problem.q_len
    if not varies_by_head(mask):
        return [schedule(mask, *axes, offset)]
    firsts = range(0, problem.heads, config.heads)
    return [schedule(mask, *axes, offset, range(first, first + config.heads)) for first in firsts]


def _stack(by_place: list[list[Schedule]], words: int) -> tuple[np.ndarray, ...]:
    """Returns the tables `offsets`, `runs` and `schedule_of`, each with a row for each place.

    Equal schedules are stored once, and the rows are padded to one size.
    """
    columns = []
    for schedules in by_place:
        keys = [each.offsets.tobytes() + each.runs.tobytes() for each in schedules]
        distinct = dict(zip(keys, schedules, strict=True))
        lengths = np.concatenate([np.diff(each.offsets) for each in distinct.values()])
        joined = Schedule(np.r_[0, lengths.cumsum()], np.concatenate([each.runs for each in distinct.values()]))
        offsets, runs = coarsened(joined, (words - len(joined.offsets)) // 4)
        columns.append((offsets, runs, np.array([list(distinct).index(key) for key in keys])))

    def padded(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        longest = max(1, *map(len, parts))
        return np.stack([np.pad(x, [(0, longest - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in parts])

    return tuple(map(padded, zip(*columns, strict=True)))
