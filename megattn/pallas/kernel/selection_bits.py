"""Gives the dense kernel a selection, as one bit for each pair. The heads of a group share their bits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.narrowing import KEY_BLOCK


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
