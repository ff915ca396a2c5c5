"""The arithmetic of one tile of queries, shared by both passes.

Scores are laid out [keys, queries], with a tile's heads side by side along the lanes. A query's statistics are then
rows, which cost no reduction across lanes. Logits are in base 2.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn._dropout import keeps
from megattn.masks._blocks import layouts_in
from megattn.pallas._launch import Keys, Launch, Queries, Ref
from megattn.pallas._lookup import GranulePairs
from megattn.pallas._plan import Tables
from megattn.pallas._problem import GRANULE

LOG2_E = math.log2(math.e)


class Step(NamedTuple):
    """Consecutive keys that a tile visits."""

    keys: Keys  # refs in VMEM
    at: jax.Array  # the first key's index in those refs
    granule: jax.Array  # its granule among all the device's keys
    size: int
    masked: bool


class Unit(NamedTuple):
    """The part of a step that one matmul scores: some of its keys, against query heads that share a KV head."""

    start: int
    size: int
    heads: range


class Position(NamedTuple):
    """A grid step. It is read once at the top of a kernel, where the interpreter can answer."""

    batch: jax.Array
    owner: jax.Array
    turn: jax.Array
    block: jax.Array

    @classmethod
    def here(cls) -> Position:
        return cls(*map(pl.program_id, range(4)))


def dot(left: jax.Array, right: jax.Array, right_axis: int = 0) -> jax.Array:
    """`left @ right`, or with `right_axis=1` `left @ right.T`, in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def staggered(units: Iterable[Unit], first: Callable[..., Any], second: Callable[..., None], lookahead: int) -> None:
    """Runs `second(unit, *first(unit))` for each unit, with `first` some units ahead.

    The compiler keeps matmuls in program order, so this is what lets one unit's softmax overlap the next one's scores.
    """
    waiting: deque[tuple[Any, ...]] = deque()
    for unit in units:
        waiting.append((unit, *first(unit)))
        if len(waiting) > lookahead:
            second(*waiting.popleft())
    for arguments in waiting:
        second(*arguments)


def _assemble(unit: Unit, heads: Iterable[int], part: Callable[[int, int], jax.Array]) -> jax.Array:
    """A unit's [keys, columns], from `part(first key, head)` for each granule and head."""
    starts = range(unit.start, unit.start + unit.size, GRANULE)
    return jnp.concatenate([jnp.concatenate([part(start, head) for head in heads], axis=1) for start in starts])


class Tile:
    """One tile of queries in the current block."""

    def __init__(self, launch: Launch, tables: Tables, queries: Queries, position: Position, index: Any) -> None:
        self.launch, self.tables, self.queries, self.position = launch, tables, queries, position
        self.layout, self.spec = launch.layout, launch.problem.spec
        size = self.layout.tile
        self.row = position.block * self.layout.tiles_per_block + index  # among all the device's tiles
        self.columns = pl.ds(index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size)
        self.batch = position.batch
        self.first_head = (position.owner * launch.grid[2] + position.turn) * self.layout.heads
        if tables.origin is not None:
            self.batch, self.first_head = self.batch + tables.origin[0], self.first_head + tables.origin[1]

    def lanes(self, heads: range) -> slice:
        """Where these heads lie in a buffer that has a column for each query of each head."""
        return slice(heads.start * self.layout.tile, heads.stop * self.layout.tile)

    def load(self, ref: Ref, heads: range) -> jax.Array:
        """These heads' queries from a block, end to end, in the arrays' orientation."""
        if self.layout.length_last:
            return self.load_rows(ref, heads)
        return ref[heads.start : heads.stop, self.columns, :].reshape(-1, ref.shape[2])

    def load_rows(self, ref: Ref, heads: range) -> jax.Array:
        return jnp.concatenate([ref[head, :, self.columns] for head in heads], axis=1)

    def store(self, ref: Ref, head: int, value: jax.Array) -> None:
        """Writes one head's [head size, queries] into a block."""
        if self.layout.length_last:
            ref[head, :, self.columns] = value.astype(ref.dtype)
        else:
            ref[head, self.columns, :] = value.astype(ref.dtype).T

    def global_indices(self, granule: Any, keys: bool) -> Any:
        """The index in the whole sequence of a granule's first query or key."""
        origin, place = self.tables.origin, self.launch.plan.place
        if origin is None:
            return granule * GRANULE
        first, pieces = (2 + len(place.queries), place.keys) if keys else (2, place.queries)
        piece = sum((granule * GRANULE >= n * len(pieces[0])).astype(jnp.int32) for n in range(1, len(pieces)))
        return origin[first + piece] + granule * GRANULE - piece * len(pieces[0])


class Visit:
    """One step of one tile. What its units share is traced once."""

    def __init__(self, tile: Tile, step: Step) -> None:
        self.tile, self.step, self.layout, self.spec = tile, step, tile.layout, tile.spec
        self._shared: dict[Any, Any] = {}

    def units(self) -> list[Unit]:
        layout, size = self.layout, self.step.size
        shared = min(layout.group, layout.heads)
        groups = [range(first, first + shared) for first in range(0, layout.heads, shared)]
        return [
            Unit(start, min(layout.unit_keys, size - start), heads[first : first + layout.unit_heads])
            for start in range(0, size, layout.unit_keys)
            for heads in groups
            for first in range(0, shared, layout.unit_heads)
        ]

    def index(self, unit: Unit) -> tuple[Any, ...]:
        """A unit's keys in k, v or their gradients."""
        kv_head = unit.heads.start // self.layout.group
        return self.tile.launch.oriented(kv_head, self._span(unit.start, unit.size), slice(None))

    def load(self, ref: Ref, unit: Unit, keys_first: bool) -> jax.Array:
        """A unit's k or v, as [keys, head size] or the other way round."""

        def read() -> jax.Array:
            x = ref[self.index(unit)]
            return x.T if keys_first == self.layout.length_last else x

        return self._once((id(ref), unit.start, unit.heads.start // self.layout.group, keys_first), read)

    def against(self, key_ref: Ref, query_ref: Ref, unit: Unit) -> jax.Array:
        """The dot product of each key with each query, [keys, queries]."""
        queries = self.tile.load(query_ref, unit.heads)
        return dot(self.load(key_ref, unit, keys_first=True), queries, 0 if self.layout.length_last else 1)

    def logits(self, unit: Unit, products: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The masked logits, and the softcap's slope at each."""
        scale, cap = self.spec.scale, self.spec.softcap
        if cap is None:
            logits, slope = products * (scale * LOG2_E), None
        else:
            squashed = jnp.tanh(products * (scale / cap))
            logits, slope = squashed * (cap * LOG2_E), 1 - squashed * squashed
        if self.step.masked:
            logits = jnp.minimum(logits, self._ceiling(unit))
        return logits, slope

    def dropped(self, unit: Unit, x: jax.Array) -> jax.Array:
        """`x` with zeros where dropout strikes. The caller makes up for the lost weight."""
        if not self.spec.dropout:
            return x

        def factor(start: int, head: int) -> jax.Array:
            return keeps(self._pairs(start, head), self.tile.tables.seed, self.spec.dropout).astype(jnp.float32)

        return x * self._once(("kept", unit), lambda: _assemble(unit, unit.heads, factor))

    def _ceiling(self, unit: Unit) -> jax.Array:
        """+inf for the pairs that may attend and -inf for the rest. Heads with one mask share it."""
        mask = self.tile.launch.plan.mask
        heads = tuple(unit.heads) if mask is not None and mask._varies_by_head() else (0,) * len(unit.heads)

        def part(start: int, head: int) -> jax.Array:
            return self._once((start, head), lambda: jnp.where(self._visible(start, head), math.inf, -math.inf))

        return self._once(("ceiling", unit.start, heads), lambda: _assemble(unit, heads, part))

    def _visible(self, start: int, head: int) -> jax.Array:
        mask, ids = self.tile.launch.plan.mask, self.step.keys.ids
        tests = [] if mask is None else [mask._allows(self._pairs(start, head))]
        if ids is not None:
            for word in (slice(n, n + 1) for n in range(ids.shape[0])):
                key_ids = self._column(ids[word, self._span(start, GRANULE)])
                tests.append(key_ids == self.tile.queries.ids[word, self.tile.columns])
        return reduce(operator.and_, tests)

    def _pairs(self, start: int, head: int) -> GranulePairs:
        tile, problem, shape = self.tile, self.tile.launch.problem, (GRANULE, self.layout.tile)
        first_key = tile.global_indices(self.step.granule + start // GRANULE, keys=True)
        return GranulePairs(
            tile.batch,
            jnp.full((1, shape[1]), tile.first_head + head),
            self._query_indices,
            first_key + lax.broadcasted_iota(jnp.int32, shape, 0),
            problem.k_len - problem.q_len,
            first_key=first_key,
            columns=tile.columns,
            words=dict(zip(layouts_in(tile.launch.plan.mask), tile.queries.words, strict=True)),
        )

    @cached_property
    def _query_indices(self) -> jax.Array:
        count, lane = self.layout.tile // GRANULE, lax.broadcasted_iota(jnp.int32, (1, GRANULE), 1)
        firsts = (self.tile.global_indices(self.tile.row * count + n, keys=False) for n in range(count))
        return jnp.concatenate([first + lane for first in firsts], axis=1)

    def _column(self, row: jax.Array) -> jax.Array:
        """A granule's [1, keys] as [keys, queries]."""
        square = jnp.broadcast_to(row, (GRANULE, GRANULE)).T
        return jnp.concatenate([square] * (self.layout.tile // GRANULE), axis=1)

    def _span(self, start: int, size: int) -> Any:
        return pl.ds(pl.multiple_of(self.step.at + start, GRANULE), size)

    def _once(self, key: Any, compute: Callable[[], jax.Array]) -> jax.Array:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]
