"""The two passes as flat functions of arrays, and their lowering to HLO, for a bridge into another framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from megattn.core.operands import Operands, check_shapes
from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.hardware.chips import INTERPRETER, find_chip
from megattn.hardware.environment import offline_tpu
from megattn.pallas import jax_compat
from megattn.pallas.passes import backward, forward, layout
from megattn.pallas.problem import Outputs, Place, Problem
from megattn.pallas.sharded.spmd import sharded_backward, sharded_forward

Program = Callable[..., tuple[jax.Array, ...]]
Arguments = Sequence[jax.ShapeDtypeStruct]


def program(settings: Settings, names: Sequence[str], chip: str | None) -> Program:
    """Returns both passes as one function of flat arrays. Without a chip, it runs in Pallas's interpreter.

    Given the operands that `names` lists, the function returns the arrays of `Outputs`. If those, d_out and perhaps
    d_lse follow the operands, it returns dq, dk, dv, and the gradients of the trained inputs and the gains.
    """

    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        operands, rest = Operands.unflatten(names, arrays[: len(names)]), arrays[len(names) :]
        check_shapes(
            operands.q.shape, operands.k.shape, operands.v.shape
        )  # in torch, the lengths may have been symbolic
        problem, operands = _located(settings, chip, operands)
        count = 2 + settings.returns_max(operands.q.dtype)
        saved = problem.saved(Outputs(*rest[:count]), *rest[count:]) if rest else None
        if settings.split is None or settings.shard is not None:
            results = backward(problem, operands, saved) if saved else forward(problem, operands)
        elif saved:
            results = sharded_backward(problem, settings.split, operands, saved)
        else:
            results = sharded_forward(problem, settings.split, operands)
        return tuple(jax.tree.leaves(results))

    return run


def layouts(settings: Settings, names: Sequence[str], chip: str | None, arguments: Arguments, passes: int) -> list[Any]:
    """Returns `layout` for the forward pass of one device's operands, and with two `passes` for the backward one."""
    found: list[list[str]] = []

    def plan(*arrays: jax.Array) -> None:
        problem, operands = _located(settings, chip, Operands.unflatten(names, arrays))
        found.extend(layout(problem, operands, bool(index)) for index in range(passes))

    with jax_compat.leaving_the_tpu_alone, lowering(arguments):
        jax.eval_shape(plan, *arguments)
    return found


def _located(settings: Settings, chip: str | None, operands: Operands) -> tuple[Problem, Operands]:
    """Describes the whole call and these operands' place in it, and gives int32 ids their axis of words."""
    shard, (q_len, k_len) = settings.placed(operands.q.shape), (operands.q.shape[2], operands.k.shape[2])
    keys, target = settings.placed_keys(operands.k.shape), INTERPRETER if chip is None else find_chip(chip)
    problem = Problem(settings, target, shard.heads, shard.q_len, keys.k_len, interpret=chip is None)
    if operands.q_ids is not None and operands.q_ids.ndim == 2:
        operands = operands._replace(q_ids=operands.q_ids[:, None], k_ids=operands.k_ids[:, None])
    if settings.shard is None:
        return problem, operands
    operands = operands._replace(mesh_position=jnp.array([shard.first_row, shard.first_head, 0], jnp.int32))
    if settings.split is not None:  # The kernel is then the very one that the whole call's manual region holds.
        return replace(problem, settings=settings._replace(shard=None, key_shard=None)).spread(settings.split), operands
    place = Place(
        (range(shard.first_query, shard.first_query + q_len),), (range(keys.first_key, keys.first_key + k_len),)
    )
    return replace(problem, places=(place,)), operands


@contextlib.contextmanager
def lowering(arguments: Arguments) -> Iterator[None]:
    """Sets JAX up to lower a program of these arguments, and puts its settings back afterwards."""
    wide = any(x.dtype.itemsize == 8 for x in arguments)
    with offline_tpu, jax_compat.older_mosaic_ir, jax_compat.use_x64(wide):
        yield


def default_platform() -> str:
    """Returns the platform that JAX lowers for when nobody names one."""
    device = jax.default_device.value
    with offline_tpu:
        return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def lower(run: Program, arguments: Arguments, platform: str) -> jax.stages.Lowered:
    with lowering(arguments):
        return jax.jit(run, keep_unused=True).trace(*arguments).lower(lowering_platforms=(platform,))


def lower_to_hlo(run: Program, arguments: Arguments, platform: str, split: Split | None) -> bytes:
    """Returns the program as a serialized HloModuleProto."""
    with jax_compat.leaving_the_tpu_alone, jax_compat.use_shardy(False):  # torch_xla reads only GSPMD's annotations
        lowered = lower(run, arguments, platform)
        if split is not None and split.devices != tuple(sorted(split.devices)):
            jax_compat.renumber_devices(lowered.compiler_ir("stablehlo"), split.devices)
        hlo: Any = lowered.compiler_ir("hlo")
        return bytes(hlo.as_serialized_hlo_module_proto())


def compile_for_cpu(run: Program, arguments: Arguments) -> Callable[[list[Any]], Sequence[jax.Array]]:
    """Returns the compiled program, as a function of a list of arrays that speak DLPack."""
    with offline_tpu, jax_compat.leaving_the_tpu_alone, jax.default_device(jax.devices("cpu")[0]):
        compiled = lower(run, arguments, "cpu").compile()

    def call(given: list[Any]) -> Sequence[jax.Array]:
        with jax_compat.leaving_the_tpu_alone, jax_compat.use_x64(True):
            results: Sequence[jax.Array] = jax.block_until_ready(compiled(*map(jax.dlpack.from_dlpack, given)))
        return results

    return call


def struct(shape: Sequence[int], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)
