"""`megattn check CONFIG --topology v6e:8x8 [key=value ...]` checks that a training step fits a TPU slice."""

from __future__ import annotations

import argparse
import dataclasses

from megattn.cli.arguments import add_config_arguments
from megattn.common.errors import InputError
from megattn.common.imports import require_installed
from megattn.estimator.step import absent_slice, memory, report
from megattn.estimator.step.compiler import OutOfMemory, UnknownTopology, compile_graph, topology_devices
from megattn.hardware.environment import only_compile
from megattn.hardware.slices import Slice, find_slice
from megattn.training.loader import load_config
from megattn.training.schema import RunConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--topology", required=True, help="one slice, by its name or shape, such as v6e-64 or v6e:8x8")


def run(arguments: argparse.Namespace) -> int:
    config, target = load_config(arguments.config, arguments.overrides), find_slice(arguments.topology)
    if config.device not in ("auto", "xla"):
        raise InputError(f"device is {config.device}, but a TPU is device xla: set device=xla")
    _prepare(target)
    # This module loads torch_xla, so it can be imported only after `_prepare`.
    from megattn.estimator.step.trace import count_parameters, trace_step

    parameters = count_parameters(config)
    memory.check_state_fits(parameters, target)
    config = config.on_devices(target.chips * config.mesh.slices, f"chips of {config.mesh.slices} x {target.name}")
    print(report.heading(config, target, parameters), flush=True)

    step = trace_step(_one_slice(config), target)
    try:
        compiled = compile_graph(step.graph, target.name, step.inputs)
    except OutOfMemory as error:
        raise memory.refusal(str(error), config, target) from None
    print(report.body(config, target, compiled, step.token_order), flush=True)
    if compiled.peak_bytes > target.hbm:
        raise memory.refusal(f"it needs {memory.gib(compiled.peak_bytes)}", config, target)
    print(f"\nThe step fits {target.name}.")
    return 0


def _prepare(target: Slice) -> None:
    """Loads the TPU compiler, and torch_xla with one virtual device for each chip of the slice."""
    from megattn.hardware.pjrt import prepare_xla  # this loads torch

    only_compile()
    absent_slice.use_compiler_flags(target.chip)
    prepare_xla(target.chips, "check", virtual=True)  # the step is only recorded, so it needs no chip
    require_installed(("jax", "libtpu"), "check", "xla")
    try:
        topology_devices(target.name)
    except UnknownTopology as error:
        raise InputError(f"--topology {target.name} is no slice that the TPU compiler knows: {error}") from None


def _one_slice(config: RunConfig) -> RunConfig:
    """Returns the config of one slice of a multi-slice job. Every slice runs the same step on its share of the rows."""
    count = config.mesh.slices
    mesh = dataclasses.replace(config.mesh, data=config.mesh.shape["data"] // count, slices=1)
    train = dataclasses.replace(config.train, batch_size=config.train.batch_size // count)
    return dataclasses.replace(config, mesh=mesh, train=train)
