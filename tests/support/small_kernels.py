"""Kernels whose cost follows from a chip's data sheet."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def copy(x):
    def kernel(source, target):
        target[...] = source[...]

    tile = pl.BlockSpec((256, 1024), lambda i: (i, 0))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, grid=(x.shape[0] // 256,), in_specs=[tile], out_specs=tile)(x)


def matmuls(counts, x):
    def kernel(counts, x, total):
        @pl.loop(0, counts[1])
        def _(_):
            total[...] += jnp.dot(x[...], x[...], preferred_element_type=jnp.float32)

    grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(1,))
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, jnp.float32), grid_spec=grid)(2 * counts, x)
