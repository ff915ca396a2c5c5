"""Packs the few queries of a group's heads into one tile, so that decoding scores each key once and not once a head.

Column `head * stride + query` holds that query of that head. The columns that are left over are computed and dropped.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.plan.kernel_config import KernelConfig


def fold(x: jax.Array, config: KernelConfig) -> jax.Array:
    """Turns [B, H, 128 queries, D] into [B, G, 128 columns, D]. If all heads share x, the result has one head too."""
    if x.shape[1] == 1:
        return jnp.tile(x[:, :, : config.fold_stride], (1, 1, KEY_BLOCK // config.fold_stride, 1))
    packed = rearrange(x[:, :, : config.fold_stride], "b (g n) s d -> b g (n s) d", n=config.folded)
    return jnp.pad(packed, [(0, 0), (0, 0), (0, KEY_BLOCK - packed.shape[2]), (0, 0)])


def unfold(x: jax.Array, config: KernelConfig) -> jax.Array:
    """Turns [B, G, 128 columns, D] into [B, H, stride, D]."""
    if not config.fold_stride:
        return x
    return rearrange(x[:, :, : config.folded * config.fold_stride], "b g (n s) d -> b (g n) s d", n=config.folded)


def heads_and_queries(config: KernelConfig) -> tuple[jax.Array, jax.Array]:
    """Returns each column's head within the group, and its query, as [1, 128]."""
    column = lax.broadcasted_iota(jnp.int32, (1, KEY_BLOCK), 1)
    return column >> (config.fold_stride.bit_length() - 1), column & (config.fold_stride - 1)
