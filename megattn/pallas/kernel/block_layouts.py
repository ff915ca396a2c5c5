"""Reads block layouts inside the kernel, which cannot gather.

Each query carries its row of the layout as packed bits. A key block loads the few words that hold its bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.narrowing import KEY_BLOCK
from megattn.masks.block_layout import Blocks
from megattn.masks.by_document import DocumentBlocks
from megattn.masks.pairs import Pairs
from megattn.masks.queries import layouts_in
from megattn.pallas.plan.tables import Plan
from megattn.pallas.problem import Problem

_MOST_UNROLLED = 4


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
