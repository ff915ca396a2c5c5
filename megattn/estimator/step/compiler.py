"""Compiles a torch_xla graph for an absent slice: with the TPU compiler, or without it as far as the partitioner."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from megattn.common.subprocesses import call_each
from megattn.hardware.compiler_flags import use_flags
from megattn.hardware.environment import use_offline_tpu

# torch_xla 2.9 passes these flags to libtpu when it finds a chip. They change the schedule, and so the memory use.
_FLAGS = {
    "xla_tpu_use_enhanced_launch_barrier": "false",
    "xla_latency_hiding_scheduler_rerun": "1",
    "xla_tpu_prefer_async_allgather_to_allreduce": "true",
    "xla_tpu_enable_flash_attention": "false",
}
_V5_FLAGS = {"xla_enable_async_all_gather": "true", "xla_enable_async_collective_permute": "true"}
_LAST_PASS = "cse_barrier_expander"  # It follows the simplifications, and removes the barriers of recomputation.
# These would rewrite the program for a CPU, which has neither bfloat16 arithmetic nor the TPU's operations.
_SKIPPED = (
    "dot-library-passes,dot_decomposer,batch-dot-simplification,all_to_all_decomposer,all-reduce-promotion,"
    "float-normalization-bf16,logistic-expander,tree_reduction_rewriter,reduce-window-rewriter,gather_expander,"
    "gather_simplifier,scatter_simplifier,scatter_expander"
)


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


def use_compiler_flags(chip: str) -> None:
    """Adds torch_xla's compiler flags for `chip` to LIBTPU_INIT_ARGS. Call this before libtpu loads.

    Flags that are already set take precedence, as they do on a real slice.
    """
    use_flags(_FLAGS | (_V5_FLAGS if chip.startswith("v5") else {}))


@contextlib.contextmanager
def placed_like(chips: Sequence[Any]) -> Iterator[None]:
    """Gives the virtual devices the coordinates of the JAX devices `chips`, which HybridMesh uses to order a mesh."""
    attributes = [
        {"name": f"TPU:{number}"} | {key: getattr(chip, key) for key in ("coords", "slice_index") if hasattr(chip, key)}
        for number, chip in enumerate(chips)
    ]
    with (
        mock.patch("torch_xla.runtime.global_runtime_device_attributes", return_value=attributes),
        mock.patch("torch_xla.core.xla_model.xla_device_hw", return_value="TPU"),
    ):
        yield


def partition(graph: bytes, chips: int, donated: Mapping[int, str]) -> str:
    """Returns one chip's simplified but unfused program. The arguments are as for `compile_graph`."""
    with tempfile.TemporaryDirectory(prefix="megattn-check-") as name:
        job, environment = (Path(name), graph, chips, donated), {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
        (failure,) = call_each(f"{__name__}:dump_partitioned", [job], environment)
        if not any(Path(name).glob(f"*after_{_LAST_PASS}*")):
            raise RuntimeError(f"XLA could not partition the step: {failure and failure.details}")
        return next(Path(name).glob(f"*before_{_LAST_PASS}*")).read_text()


def dump_partitioned(folder: Path, graph: bytes, chips: int, donated: Mapping[int, str]) -> None:
    """Has JAX's CPU compiler run XLA's partitioner, which is the same for every device.

    That compiler cannot finish a TPU's program, so this ends its process as soon as the result has been dumped.
    """
    import jax

    def exit_when_dumped() -> None:
        while not any(folder.glob(f"*after_{_LAST_PASS}*")):
            time.sleep(0.05)
        os._exit(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The compiler may abort before it is stopped.
    threading.Thread(target=exit_when_dumped, daemon=True).start()
    jax.config.update("jax_num_cpu_devices", chips)
    module, devices, options = spmd_job(graph, jax.devices(), donated)
    debug = options.executable_build_options.debug_options
    debug.xla_dump_to, debug.xla_dump_hlo_pass_re, debug.xla_dump_hlo_as_text = str(folder), _LAST_PASS, True
    debug.xla_disable_hlo_passes = _SKIPPED
    devices[0].client.compile_and_load(module, devices, options)
