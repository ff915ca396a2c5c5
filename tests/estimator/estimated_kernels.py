"""Prints, as JSON, the v5e estimates of small kernels whose cost follows from the chip's data sheet."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from small_kernels import copy, matmuls

from megattn.estimator import kernel as offline
from megattn.pallas.jax_compat import older_mosaic_ir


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
