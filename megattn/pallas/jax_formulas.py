"""Formulas on JAX arrays, and one device's part of the captured inputs that they read."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from megattn.core.narrowing import KEY_BLOCK
from megattn.formulas.graph import Array, Library
from megattn.pallas.problem import Problem, TokenRanges

_DTYPES = {"bool": jnp.bool_, "int": jnp.int32, "float": jnp.float32}


def _erf(x: Array) -> Array:
    """Mosaic has no erf. This is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * jnp.exp(-x * x)
    return jnp.where(x < 0, tail - 1, 1 - tail)


def _is_power_of_two(x: Array) -> bool:
    return isinstance(x, int) and x > 0 and math.log2(x).is_integer()


JAX = Library(
    jnp,
    cast=lambda x, kind: jnp.asarray(x).astype(_DTYPES[kind]),
    constant=lambda value, kind: value,
    special={
        "erf": _erf,
        "invert": jnp.invert,  # a comparison of two constants is a Python bool, whose ~ is an integer
        # A TPU has no instruction that divides integers.
        "floordiv": lambda x, y: x >> (y.bit_length() - 1) if _is_power_of_two(y) else x // y,
        "mod": lambda x, y: x & (y - 1) if _is_power_of_two(y) else x % y,
    },
)
OUTSIDE_THE_KERNEL = JAX._replace(constant=lambda value, kind: jnp.asarray(value, _DTYPES[kind]))


class HeldTokens(NamedTuple):
    """The tokens that a device holds."""

    queries: TokenRanges
    keys: TokenRanges

    def take(self, problem: Problem, x: jax.Array, along: str, sheared: bool) -> jax.Array:
        """Returns a captured input as the kernel reads it: [B or 1, H or 1, 1, tokens], or queries by keys if it has a
        value for each pair.
        """
        if along == "diagonal":
            before = self.keys.extent + KEY_BLOCK + 1 - problem.k_len - self.queries.extent % KEY_BLOCK
            length = self.queries.extent // KEY_BLOCK * KEY_BLOCK + self.keys.extent + KEY_BLOCK
            x = jnp.pad(x, [(0, 0)] * 3 + [(before, max(length - before - x.shape[3], 0))], mode="edge")
            while sheared and (rows := x.shape[2]) < KEY_BLOCK:  # row i is shifted by i
                x = jnp.concatenate([x, jnp.pad(x[..., :-rows], [(0, 0)] * 3 + [(rows, 0)])], axis=2)
            return x
        if along == "pair":
            return self.keys.take(self.queries.take(x, 2), 3)
        return self.keys.take(x, 3) if along == "key" else self.queries.take(x.mT, 3)

    def first_diagonal(self, first_query: Array, first_key: Array) -> Array:
        """Returns where the 256 diagonals of a block of 128 queries and 128 keys start. The main one is 128 later."""
        return first_query - self.queries.extent % KEY_BLOCK + self.keys.extent - first_key
