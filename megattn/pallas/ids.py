"""Segment ids of any integer type, as the int32 words that a TPU can compare."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def id_words(q_ids: Any, k_ids: Any) -> tuple[jax.Array, ...]:
    """JAX or numpy ids [B, S] as int32 [B, words, S]. The first word is negative exactly where the id is."""
    for ids in (q_ids, k_ids):
        if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.dtype == np.uint64:
            raise TypeError(f"segment_ids must be integers that fit int64, got {ids.dtype}")
    if all(np.can_cast(ids.dtype, np.int32) for ids in (q_ids, k_ids)):
        return tuple(jnp.asarray(ids, jnp.int32)[:, None] for ids in (q_ids, k_ids))

    def two_words(ids: Any) -> jax.Array:
        ids = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
        low, high = (ids & 0x7FFFFFFF).astype(np.int32), (ids >> 31).astype(np.int32)
        return jnp.stack([jnp.where(ids < 0, np.int32(-1), low), high], axis=1)

    return two_words(q_ids), two_words(k_ids)
