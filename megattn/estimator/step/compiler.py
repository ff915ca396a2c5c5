"""Compiles a torch_xla graph with the real TPU compiler, for an absent slice.

This module uses private JAX APIs, because JAX has no public way to compile HLO that it did not lower itself.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megattn.hardware.environment import use_offline_tpu


class UnknownTopology(ValueError):
    pass


class OutOfMemory(RuntimeError):
    pass


class Compiled(NamedTuple):
    hlo: str  # one chip's program, after partitioning and optimisation
    argument_bytes: int  # this and all the sizes below are per chip
    output_bytes: int
    alias_bytes: int  # the part of the outputs that reuses the memory of donated arguments
    temporary_bytes: int
    code_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.alias_bytes + self.temporary_bytes + self.code_bytes


def topology_devices(topology: str, **options: Any) -> list[Any]:
    """Returns one JAX device for each chip of the topology, in the order in which torch_xla numbers them."""
    use_offline_tpu()
    from jax.errors import JaxRuntimeError
    from jax.experimental import topologies

    if topology.startswith("v4:"):
        options["chip_config_name"] = "megacore"  # torch_xla runs v4 as a megacore; v5p is one by default
    try:
        return sorted(topologies.get_topology_desc(topology, "tpu", **options).devices, key=lambda device: device.id)
    except JaxRuntimeError as error:
        raise UnknownTopology(str(error).splitlines()[0]) from None


def compile_graph(module_proto: bytes, topology: str, donated: Mapping[int, str] | None = None) -> Compiled:
    """Compiles a serialized HloModuleProto as one SPMD program over all chips of a topology such as "v5e:2x2".

    `donated` lists the arguments whose memory the outputs may reuse. It maps each one's position to its sharding.
    """
    chips = topology_devices(topology)
    from jax.errors import JaxRuntimeError

    try:
        executable = chips[0].client.compile(*spmd_job(module_proto, chips, donated))
    except JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemory(re.sub(r"RESOURCE_EXHAUSTED: ", "", str(error).splitlines()[0]).rstrip(". ")) from None
    memory = executable.get_compiled_memory_stats()
    return Compiled(
        executable.hlo_modules()[0].to_string(),
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes,
        memory.alias_size_in_bytes,
        memory.temp_size_in_bytes,
        memory.generated_code_size_in_bytes,
    )


def spmd_job(module_proto: bytes, chips: Sequence[Any], donated: Mapping[int, str] | None) -> tuple[bytes, Any, Any]:
    """Returns the module, the devices and the options with which a JAX client compiles one SPMD program."""
    from jax._src import compiler
    from jax._src.lib import _jax

    options = compiler.get_compile_options(1, len(chips), np.array([[chip.id for chip in chips]]))
    build = options.executable_build_options
    build.use_spmd_partitioning, build.use_shardy_partitioner = True, False
    build.allow_spmd_sharding_propagation_to_output = [True]
    module = _jax.mlir.xla_computation_to_mlir_module(_jax.XlaComputation(module_proto))
    return (_with_donors(module, donated) if donated else module).encode(), _jax.DeviceList(tuple(chips)), options


def _with_donors(text: str, donated: Mapping[int, str]) -> str:
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context():
        module = ir.Module.parse(text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        known = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [()] * len(main.arguments)
        attributes = [{named.name: named.attr for named in argument} for argument in known]
        for position, sharding in donated.items():
            attributes[position]["jax.buffer_donor"] = ir.BoolAttr.get(True)
            attributes[position]["mhlo.sharding"] = ir.StringAttr.get(sharding)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(argument) for argument in attributes])
        return str(module)
