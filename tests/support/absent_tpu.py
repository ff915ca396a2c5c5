"""Compiles JAX functions with the real TPU compiler, for chips that are not there."""

import jax
from jax.experimental import topologies

from megattn.hardware.chips import CHIPS


def compile_for(chip, function, *shapes):
    device = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(CHIPS[chip].topology, "tpu").devices[0])
    arguments = [x and jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device) for x in shapes]
    return jax.jit(function).lower(*arguments).compile()
