"""Reads tables inside the kernel, which cannot gather: block layouts, a selection's bits, and values by distance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.masks.block_layout import Blocks
from megattn.masks.by_document import DocumentBlocks
from megattn.masks.pairs import Pairs
from megattn.masks.queries import layouts_in
from megattn.pallas.plan.tables import Plan
from megattn.pallas.problem import Problem

_MOST_UNROLLED = 4
WIDTH = 2 * KEY_BLOCK
_SLAB = 8  # the rows of one register


def layout_words(problem: Problem, plan: Plan) -> list[jax.Array]:
    """Returns the packed bits of each layout in the mask, as int32 [B or 1, words, Sq]."""

    def words(layout: Blocks) -> jax.Array:
        bits = np.pad(layout.table, [(0, 0), (0, -layout.shape[1] % 32)])
        packed = np.packbits(bits, axis=1, bitorder="little").view("<i4")
        if isinstance(layout, DocumentBlocks):
            rows = layout.row(plan.captured[layout.query][:, 0, 0], 0)
        else:
            rows = layout.row(plan.held.queries.indices(), problem.k_len - problem.q_len)[None]
        return jnp.asarray(packed)[rows].mT

    return [words(layout) for layout in layouts_in(plan.mask)]


@dataclass(frozen=True)
class KeyBlockPairs(Pairs):
    """The pairs of one key block and one tile of queries, as [keys, queries]."""

    first_key: Any = None
    columns: Any = None  # the tile's slice of its block of queries
    words: Any = None  # a ref for each layout

    def lookup(self, mask: object, table: np.ndarray, row: jax.Array, key: jax.Array, block_size: int) -> jax.Array:
        ref, keys_per_word = self.words[mask], min(32 * block_size, 1 << 30)

        def load(index: Any) -> jax.Array:
            return ref[pl.ds(jnp.minimum(index, ref.shape[0] - 1), 1), self.columns]

        def from_word(index: Any, word: jax.Array) -> jax.Array:
            return jnp.where(key >= index * keys_per_word, load(index), word)

        if isinstance(mask, DocumentBlocks):  # A document may start anywhere, so a key's bit may be in any word.
            word, count = jnp.broadcast_to(load(0), key.shape), ref.shape[0]
            word = lax.fori_loop(1, count, from_word, word, unroll=count <= _MOST_UNROLLED) if count > 1 else word
        else:
            first = lax.div(self.first_key, keys_per_word)
            word = load(first)
            for later in range(1, 1 + (keys_per_word % KEY_BLOCK and pl.cdiv(KEY_BLOCK, keys_per_word))):
                word = from_word(first + later, word)
        return (word >> (lax.div(key, block_size) & 31)) & 1 == 1


def packed(starts: jax.Array, block_size: int, k_len: int) -> jax.Array:
    """Turns first keys [B, G, Sq, K] into int32 [B, G, k_len / 32, Sq]."""
    starts, firsts = starts.transpose(0, 1, 3, 2)[:, :, :, None], jnp.arange(0, k_len, 32, dtype=jnp.int32)[:, None]

    def before(key: jax.Array) -> jax.Array:
        count = jnp.clip(key - firsts, 0, 32)
        return jnp.where(count == 32, -1, (1 << (count & 31)) - 1)

    bits = jnp.where(starts < 0, 0, before(starts + block_size) & ~before(starts))
    return lax.reduce(bits, jnp.int32(0), lax.bitwise_or, (2,))


def unpacked(ref: Any, kv_head: int, key_block: Any, columns: Any) -> jax.Array:
    """Reads the bits of one key block and one tile of queries, as booleans [keys, queries]."""
    count = KEY_BLOCK // 32
    rows = [ref[kv_head, pl.ds(key_block * count + n, 1), columns] for n in range(count)]
    words = jnp.concatenate([jnp.broadcast_to(row, (32, row.shape[1])) for row in rows])
    return (words >> (lax.broadcasted_iota(jnp.int32, words.shape, 0) & 31)) & 1 == 1


def spread(row: jax.Array) -> jax.Array:
    slab = _sheared(jnp.broadcast_to(row, (_SLAB, WIDTH)), 1)
    return jnp.concatenate([_rolled(slab, first)[:, KEY_BLOCK:] for first in range(0, KEY_BLOCK, _SLAB)])


def gather(square: jax.Array) -> jax.Array:
    """Returns the sum along each diagonal."""
    wide = jnp.concatenate([jnp.zeros_like(square), square], axis=1)
    first, *rest = (_rolled(wide[first : first + _SLAB], -first) for first in range(0, KEY_BLOCK, _SLAB))
    return _sheared(sum(rest, first), -1).sum(0, keepdims=True)


def _sheared(slab: jax.Array, direction: int) -> jax.Array:
    """Rotates row i by i lanes."""
    row = lax.broadcasted_iota(jnp.int32, slab.shape, 0)
    for bit in (1, 2, 4):
        slab = jnp.where(row & bit != 0, _rolled(slab, direction * bit), slab)
    return slab


def _rolled(x: jax.Array, shift: int) -> jax.Array:
    return pltpu.roll(x, shift % WIDTH, 1) if shift else x
