"""Prints, as JSON, the v5e estimates of small kernels whose cost follows from the chip's data sheet."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.estimator import kernel as offline
from megattn.pallas.jax_compat import older_mosaic_ir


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


def summary(fn, *args):
    try:
        [(_, kernel)] = offline.estimate("v5e", fn, *args).kernels
    except ValueError as error:
        return str(error)
    return {"ms": 1e3 * kernel.seconds, "bytes": kernel.dma_bytes}


if __name__ == "__main__":
    offline.prepare()
    older_mosaic_ir.keep()
    square = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    results = {
        "copy": summary(copy, jax.ShapeDtypeStruct((32768, 1024), jnp.float32)),
        "10 matmuls": summary(matmuls, np.array([0, 5], np.int32), square),
        "30 matmuls": summary(matmuls, np.array([0, 15], np.int32), square),
        "unknown count": summary(matmuls, jax.ShapeDtypeStruct((2,), jnp.int32), square),
    }
    print(json.dumps(results))
