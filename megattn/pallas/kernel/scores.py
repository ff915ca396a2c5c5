"""The arithmetic that both passes share for one key slice: load, score, modify, mask and drop."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.dropout import keeps
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.settings import LOG2_E, Settings
from megattn.formulas.derivative import Modified, with_derivatives
from megattn.masks.queries import layouts_in, varies_by_head
from megattn.masks.selection import Chosen, chosen_in
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel import lookups
from megattn.pallas.kernel.launch import Ref, heads_and_queries
from megattn.pallas.kernel.lookups import KeyBlockPairs, unpacked
from megattn.pallas.kernel.tile import KeySlice, SubTile, Tile, as_columns, assemble, dot


class Logits(NamedTuple):
    values: jax.Array  # masked
    slope: jax.Array | None  # the softcap's
    modified: dict[tuple[int, int], Modified]  # the score_mod's derivatives for each piece, in the backward pass


class TileScores:
    """Scores one tile against one key slice. Whatever its sub-tiles share is traced only once."""

    def __init__(self, tile: Tile, key_slice: KeySlice) -> None:
        self.tile, self.key_slice, self.config, self.settings = tile, key_slice, tile.config, tile.settings
        self._shared: dict[Any, Any] = {}

    def sub_tiles(self) -> list[SubTile]:
        config, size = self.config, self.key_slice.size
        shared = min(config.group, config.heads)
        groups = [range(first, first + shared) for first in range(0, config.heads, shared)]
        return [
            SubTile(start, min(config.block_kv_compute, size - start), heads[first : first + config.sub_tile_heads])
            for start in range(0, size, config.block_kv_compute)
            for heads in groups
            for first in range(0, shared, config.sub_tile_heads)
        ]

    def index(self, sub_tile: SubTile) -> tuple[Any, ...]:
        """Returns the index of a sub-tile's keys in k, v or their gradients."""
        kv_head = sub_tile.heads.start // self.config.group
        return self.tile.launch.oriented(kv_head, self._span(sub_tile.start, sub_tile.size), slice(None))

    def load(self, ref: Ref, sub_tile: SubTile, keys_first: bool) -> jax.Array:
        """Reads a sub-tile's k or v, as [keys, head size] or the other way round."""

        def read() -> jax.Array:
            x = ref[self.index(sub_tile)]
            return x.T if keys_first == self.config.length_last else x

        return self._once((id(ref), sub_tile.start, sub_tile.heads.start // self.config.group, keys_first), read)

    def turned_queries(self, ref: Ref, heads: range) -> jax.Array:
        """Reads the tile's q or d_out as [head size, queries]."""
        if self.tile.is_turned(ref):
            return self.tile.load(ref, heads)
        return self._once((id(ref), heads), lambda: self.tile.load(ref, heads).T)

    def against(self, key_ref: Ref, query_ref: Ref, sub_tile: SubTile) -> jax.Array:
        """Returns the dot product of each key with each query, as [keys, queries]."""
        queries = self.tile.load(query_ref, sub_tile.heads)
        return dot(self.load(key_ref, sub_tile, keys_first=True), queries, 0 if self.tile.is_turned(query_ref) else 1)

    def logits(self, sub_tile: SubTile, products: jax.Array, backward: bool = False) -> Logits:
        """Applies the scale, the softcap, the score_mod and the mask to the products of keys and queries."""
        (logits, slope), mod = scaled(products, self.settings, self.tile.launch.relative), self.settings.score_mod
        masked = self.key_slice.needs_mask(sub_tile)
        if mod is None:
            return Logits(jnp.minimum(logits, self._ceiling(sub_tile)) if masked else logits, slope, {})

        parts = {}
        for start, head in self.pieces(sub_tile):
            pairs = replace(self._pairs(start, head), score=self.piece(sub_tile, logits, start, head))
            if backward:
                parts[start, head] = with_derivatives(mod, self.settings.captured, JAX, pairs.read)
            else:
                parts[start, head] = Modified(mod(JAX, pairs.read), None, {})
        shape = KEY_BLOCK, self.config.block_q
        logits = assemble(sub_tile, sub_tile.heads, lambda *at: jnp.broadcast_to(parts[at].score, shape))
        # This selects, where the code above takes a minimum, since a score_mod may give NaN for a hidden pair.
        return Logits(jnp.where(self._ceiling(sub_tile) > 0, logits, -math.inf) if masked else logits, slope, parts)

    def add_to_sums(self, sub_tile: SubTile, terms: list[tuple[Ref, jax.Array]], decay: Any = None) -> None:
        """Adds each term to its heads' columns of one of the tile's sums, which first shrink by `decay`."""
        lanes, take_over = self.tile.lanes(sub_tile.heads), self.key_slice.take_over
        if opens := take_over is not None and sub_tile.start == 0:
            take_over(sub_tile.heads)
        for ref, term in terms:
            ref[:, lanes] = term if opens else term + (ref[:, lanes] if decay is None else ref[:, lanes] * decay)

    def pieces(self, sub_tile: SubTile) -> list[tuple[int, int]]:
        """Returns the first key and the head of each piece of a sub-tile. A piece is one key block for one head."""
        return [
            (start, head)
            for start in range(sub_tile.start, sub_tile.start + sub_tile.size, KEY_BLOCK)
            for head in sub_tile.heads
        ]

    def piece(self, sub_tile: SubTile, x: jax.Array, start: int, head: int) -> jax.Array:
        row, column = start - sub_tile.start, (head - sub_tile.heads.start) * self.config.block_q
        return x[row : row + KEY_BLOCK, column : column + self.config.block_q]

    def add_to_captured(self, ref: Ref, along: str, start: int, head: int, term: jax.Array) -> None:
        """Adds one piece's term to the gradient of a captured input. This is the transpose of `_captured`."""
        squares = [term[:, first : first + KEY_BLOCK] for first in range(0, self.config.block_q, KEY_BLOCK)]
        if along == "query":
            ref[head, :, self.tile.columns] += term.sum(0, keepdims=True)
        elif along == "key":
            ref[head, :, self._own_keys(start)] += reduce(operator.add, squares).T.sum(0, keepdims=True)
        elif along == "pair":
            ref[head, self.tile.columns, self._own_keys(start)] = term.T
        else:
            for square, span in zip(squares, self._diagonal_spans(start), strict=True):
                ref[head, :, span] += square if self.config.sheared else lookups.gather(square)

    def _captured(self, start: int, head: int, place: int) -> jax.Array:
        """Reads a captured input for one key block and head. The result broadcasts to [keys, queries]."""
        ref, along = self.tile.queries.captured[place], self.settings.captured[place].along
        head = min(head, ref.shape[0] - 1)

        def read() -> jax.Array:
            if along == "query":
                return ref[head, :, self.tile.columns]
            if along == "key":
                return as_columns(ref[head, :, self._own_keys(start)], self.config.block_q)
            if along == "pair":
                return ref[head, self.tile.columns, self._own_keys(start)].T
            parts = [ref[head, :, span] for span in self._diagonal_spans(start)]
            return jnp.concatenate(parts if self.config.sheared else list(map(lookups.spread, parts)), axis=1)

        return self._once(("captured", start, head, place), read)

    def _selected(self, start: int, head: int, chosen: Chosen) -> jax.Array:
        """Says which pairs of one key block and head a selection covers."""
        ref = self.tile.queries.selections[chosen_in(self.tile.launch.plan.mask).index(chosen)]
        kv_head, key_block = (
            min(head // self.config.group, ref.shape[0] - 1),
            self.key_slice.key_block + start // KEY_BLOCK,
        )
        return self._once((chosen, start, kv_head), lambda: unpacked(ref, kv_head, key_block, self.tile.columns))

    def _own_keys(self, start: int) -> Any:
        """Returns the slice of one key block among all the device's keys."""
        return pl.ds(pl.multiple_of(self.key_slice.key_block * KEY_BLOCK + start, KEY_BLOCK), KEY_BLOCK)

    def _diagonal_spans(self, start: int) -> list[Any]:
        first_key = self.tile.global_indices(self.key_slice.key_block + start // KEY_BLOCK, keys=True)
        firsts = (self.tile.launch.plan.held.first_diagonal(query, first_key) for query in self._first_queries)
        skipped = KEY_BLOCK * self.config.sheared  # the shifted copies hold the earlier diagonals
        return [pl.ds(pl.multiple_of(first + skipped, KEY_BLOCK), lookups.WIDTH - skipped) for first in firsts]

    def dropped(self, sub_tile: SubTile, x: jax.Array) -> jax.Array:
        """Returns `x` with zeros where dropout strikes. The caller scales up what remains."""
        if not self.settings.dropout:
            return x

        def factor(start: int, head: int) -> jax.Array:
            return keeps(self._pairs(start, head), self.tile.tables.scalars["seed"], self.settings.dropout).astype(
                jnp.float32
            )

        return x * self._once(("kept", sub_tile), lambda: assemble(sub_tile, sub_tile.heads, factor))

    def _ceiling(self, sub_tile: SubTile) -> jax.Array:
        """Returns +inf for the pairs that may attend and -inf for the others. Heads with the same mask share it."""
        mask = self.tile.launch.plan.mask
        heads = tuple(sub_tile.heads) if varies_by_head(mask) else (0,) * len(sub_tile.heads)

        def part(start: int, head: int) -> jax.Array:
            return self._once((start, head), lambda: jnp.where(self._visible(start, head), math.inf, -math.inf))

        return self._once(("ceiling", sub_tile.start, heads), lambda: assemble(sub_tile, heads, part))

    def _visible(self, start: int, head: int) -> jax.Array:
        mask, ids = self.tile.launch.plan.mask, self.key_slice.keys.ids
        tests = [] if mask is None else [mask.allows(self._pairs(start, head))]
        if ids is not None:
            for word in (slice(n, n + 1) for n in range(ids.shape[0])):
                key_ids = as_columns(ids[word, self._span(start, KEY_BLOCK)], self.config.block_q)
                tests.append(key_ids == self.tile.queries.ids[word, self.tile.columns])
        # A mask may ignore the queries or the keys, and so return a single row or column.
        return jnp.broadcast_to(reduce(operator.and_, tests), (KEY_BLOCK, self.config.block_q))

    def _pairs(self, start: int, head: int) -> KeyBlockPairs:
        tile, problem, shape = self.tile, self.tile.launch.problem, (KEY_BLOCK, self.config.block_q)
        first_key = tile.global_indices(self.key_slice.key_block + start // KEY_BLOCK, keys=True)
        heads = jnp.full((1, shape[1]), tile.first_head + head)
        return KeyBlockPairs(
            jnp.full((1, shape[1]), tile.batch),
            heads + heads_and_queries(self.config)[0] if self.config.fold_stride else heads,
            self._query_indices,
            first_key + lax.broadcasted_iota(jnp.int32, shape, 0),
            problem.k_len - problem.q_len,
            library=JAX,
            captured=partial(self._captured, start, head),
            selected=partial(self._selected, start, head),
            first_key=first_key,
            columns=tile.columns,
            words=dict(zip(layouts_in(tile.launch.plan.mask), tile.queries.words, strict=True)),
        )

    @cached_property
    def _first_queries(self) -> list[Any]:
        count = self.config.block_q // KEY_BLOCK
        return [self.tile.global_indices(self.tile.row * count + n, keys=False) for n in range(count)]

    @cached_property
    def _query_indices(self) -> jax.Array:
        if self.config.fold_stride:
            return self._first_queries[0] + heads_and_queries(self.config)[1]
        lane = lax.broadcasted_iota(jnp.int32, (1, KEY_BLOCK), 1)
        return jnp.concatenate([first + lane for first in self._first_queries], axis=1)

    def _span(self, start: int, size: int) -> Any:
        return pl.ds(pl.multiple_of(self.key_slice.at + start, KEY_BLOCK), size)

    def _once(self, key: Any, compute: Callable[[], jax.Array]) -> jax.Array:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]


def scaled(products: jax.Array, settings: Settings, relative: bool) -> tuple[jax.Array, jax.Array | None]:
    """Returns the logits after the scale and the softcap, and the softcap's slope. Unless `relative`, the base is 2."""
    scale, cap, base = settings.scale, settings.softcap, 1.0 if relative else LOG2_E
    if cap is None:
        return products * (scale * base), None
    squashed = jnp.tanh(products * (scale / cap))
    return squashed * (cap * base), 1 - squashed * squashed
