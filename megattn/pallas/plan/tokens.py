"""Where one device's queries or keys lie in the whole sequence."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class TokenRanges(NamedTuple):
    starts: tuple[Any, ...]  # of each piece; they are arrays if they differ among devices
    lengths: tuple[int, ...]  # padding included
    extent: int  # no device's pieces reach past this

    def indices(self) -> jax.Array:
        pieces = zip(self.starts, self.lengths, strict=True)
        return jnp.concatenate([start + jnp.arange(length, dtype=jnp.int32) for start, length in pieces])

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        """Takes this device's tokens from an array that runs along the whole sequence.

        Padding repeats the last value, so that it does not widen a tile's range of values.
        """
        missing = max(self.extent - x.shape[axis], 0)
        x = jnp.pad(x, [(0, missing * (n == axis)) for n in range(x.ndim)], mode="edge")
        pieces = zip(self.starts, self.lengths, strict=True)
        return jnp.concatenate([lax.dynamic_slice_in_dim(x, start, length, axis) for start, length in pieces], axis)
