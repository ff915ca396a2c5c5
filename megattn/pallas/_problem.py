"""What one device is asked to compute: the static description, and the arrays that go with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from megattn._spec import Spec
from megattn.pallas._chips import Chip

GRANULE = 128  # keys are planned, and positions placed, in units of one vector register's width


class Place(NamedTuple):
    """Where a device's queries and keys lie in the whole sequences: the start of each of their equal pieces."""

    queries: tuple[int, ...] = (0,)
    keys: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Problem:
    spec: Spec
    chip: Chip
    heads: int  # these three describe the whole call, of which the arrays may be a shard
    q_len: int
    k_len: int
    places: tuple[Place, ...] = (Place(),)  # every place that some device takes
    interpret: Any = False  # True, or the TPU interpreter's parameters


class Operands(NamedTuple):
    """One device's arrays."""

    q: jax.Array  # [B, H, Sq, D]
    k: jax.Array  # [B, G, Sk, D]
    v: jax.Array  # [B, G, Sk, Dv]
    q_ids: jax.Array | None = None  # int32 [B, words, Sq]; the first word is negative for padding
    k_ids: jax.Array | None = None
    seed: jax.Array | None = None  # int32 [2]
    shard: jax.Array | None = None  # int32 [3]: the first batch row, the first head and an index into `places`


class Outputs(NamedTuple):
    out: jax.Array  # [B, H, Sq, Dv]
    lse: jax.Array  # float32 [B, H, 1, Sq], which a TPU stores without padding
    max_logit: jax.Array | None  # the same, if the spec needs it


class Gradients(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
