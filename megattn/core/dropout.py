"""Decides which attention weights dropout keeps, from a hash of the seed and the indices of each pair.

It uses only int32 operators. So the kernel and torch keep the same weights, forward and backward, under any tiling or
sharding.
"""

from __future__ import annotations

import operator

from megattn.formulas.graph import Array
from megattn.masks.pairs import Pairs

# The multipliers of MurmurHash3's finaliser, as int32.
_FIRST, _SECOND = 0x85EBCA6B - (1 << 32), 0xC2B2AE35 - (1 << 32)


def keeps(pairs: Pairs, seed: Array, rate: float) -> Array:
    """Returns True with probability 1 - rate. `seed` holds two int32 words, and the indices in `pairs` are int32."""
    shifted = pairs.library.special.get("rshift", operator.rshift)

    def fold(x: Array, bits: int) -> Array:
        return x ^ (shifted(x, bits) & ((1 << (32 - bits)) - 1))  # the & makes the shift a logical one

    def scramble(x: Array) -> Array:
        """Leaves the high bits well mixed, which is all that a comparison needs."""
        return fold(x * _FIRST, 13) * _SECOND

    def mix(x: Array) -> Array:
        return fold(scramble(fold(x, 16)), 16)

    # Only the last scramble runs once per pair; the mixes run once per query or key.
    row, column = (
        mix(mix(mix(pairs.batch ^ word) ^ pairs.head) ^ index)
        for word, index in ((seed[0], pairs.query), (seed[1], ~pairs.key))
    )
    return scramble(row + column) >= min(round(rate * 2**32), 2**32 - 1) - 2**31
