"""Converts between a row of 256 diagonals and the square that they fill. It rotates lanes, as a kernel cannot gather.

Entry [key, query] of the square is entry 128 + query - key of the row.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK

WIDTH = 2 * KEY_BLOCK
_SLAB = 8  # the rows of one register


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
