"""Compiles a torch_xla graph with the real TPU compiler, for a slice that is not there.

It uses private names of JAX, which has no public way to compile HLO that it did not lower itself.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megattn._offline_env import use_offline_tpu


class Compiled(NamedTuple):
    hlo: str  # one chip's program, after partitioning and optimisation
    argument_bytes: int  # these three are per chip
    output_bytes: int
    temporary_bytes: int


def compile_graph(module_proto: bytes, topology: str) -> Compiled:
    """Compiles a serialised HloModuleProto as one SPMD program over all chips of a topology such as "v5e:2x2"."""
    use_offline_tpu()
    from jax._src import compiler
    from jax._src.lib import _jax
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(topology, "tpu").devices
    options = compiler.get_compile_options(1, len(devices), np.array([[device.id for device in devices]]))
    build = options.executable_build_options
    build.use_spmd_partitioning, build.use_shardy_partitioner = True, False
    build.allow_spmd_sharding_propagation_to_output = [True]
    module = _jax.mlir.xla_computation_to_mlir_module(_jax.XlaComputation(module_proto))
    executable = devices[0].client.compile(module.encode(), _jax.DeviceList(tuple(devices)), options)
    memory = executable.get_compiled_memory_stats()
    return Compiled(
        executable.hlo_modules()[0].to_string(),
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes,
        memory.temp_size_in_bytes,
    )
