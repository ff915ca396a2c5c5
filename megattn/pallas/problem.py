"""What one device is asked to compute: the static description, and the arrays that go with it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megattn.core.operands import Move
from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.hardware.chips import INTERPRETER, Chip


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


class Place(NamedTuple):
    """The tokens of the whole sequences that a device holds. If there are several pieces, they are equally long and
    whole key blocks.
    """

    queries: tuple[range, ...]
    keys: tuple[range, ...]


@dataclass(frozen=True)
class Problem:
    settings: Settings
    chip: Chip
    heads: int  # these three describe the whole call, of which the arrays may be a shard
    q_len: int
    k_len: int
    places: tuple[Place, ...] = ()  # every place that some device takes; none if each holds all tokens
    interpret: Any = False  # True, or the TPU interpreter's parameters

    def spread(self, split: Split) -> Problem:
        """Returns the problem of the devices among which `split` deals out the tokens."""
        return replace(self, places=tuple(Place(*each) for each in split.places(self.q_len, self.k_len)))

    def saved(self, outputs: Outputs, d_out: Any, d_lse: Any = None) -> Saved:
        """Returns what the backward pass takes."""
        relative = self.settings.has_relative_lse(outputs.out.dtype)
        return Saved(outputs.out, outputs.lse, d_out, d_lse, outputs.max_logit if relative else None)

    @property
    def has_native_exp2(self) -> bool:
        return self.chip is not INTERPRETER and "native exp2" not in self.settings.without

    def exp2(self, x: jax.Array) -> jax.Array:
        """For the older Mosaic IR, JAX lowers its exp2 as exp(x ln 2), which costs two more multiplications. It lowers
        a power of 2 to the chip's own instruction for every version.
        """
        return 2.0**x if self.has_native_exp2 else jnp.exp2(x)

    @property
    def query_stop(self) -> int:
        """One past the last query that is no padding."""
        return min(self.q_len, max((place.queries[-1].stop for place in self.places), default=self.q_len))

    @property
    def key_stop(self) -> int:
        """One past the last key that is no padding."""
        return min(self.k_len, max((place.keys[-1].stop for place in self.places), default=self.k_len))


class Outputs(NamedTuple):
    """The forward pass's results. Under `Settings.has_relative_lse`, lse is that of the scores less `max_logit`."""

    out: Any  # [B, H, Sq, Dv]
    lse: Any  # in base 2, as float32 [B, H, 1, Sq], which a TPU stores without padding
    max_logit: Any = None  # natural, of the same shape, or None unless the settings or a relative lse need it

    def map(self, move: Move) -> Outputs:
        return Outputs(move(self.out, 2), move(self.lse, 3), _maybe(move, self.max_logit, 3))


class Saved(NamedTuple):
    """The forward pass's results, and their cotangents."""

    out: Any
    lse: Any
    d_out: Any
    d_lse: Any = None  # that of the natural lse, or None if no gradient flows through it
    max_logit: Any = None  # present if lse is relative to it

    def map(self, move: Move) -> Saved:
        statistics = (_maybe(move, x, 3) for x in (self.d_lse, self.max_logit))
        return Saved(move(self.out, 2), move(self.lse, 3), move(self.d_out, 2), *statistics)


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    captured: tuple[Any, ...] = ()  # of the trained inputs
    gains: Any = None


def _maybe(move: Move, x: jax.Array | None, axis: int) -> jax.Array | None:
    return None if x is None else move(x, axis)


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
