"""The two passes as flat functions of arrays, and their lowering to HLO, for a bridge into another framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.hardware.chips import INTERPRETER, find_chip
from megattn.hardware.environment import offline_tpu
from megattn.pallas import jax_compat
from megattn.pallas.kernel.backward import backward
from megattn.pallas.kernel.forward import forward
from megattn.pallas.problem import Operands, Place, Problem, Saved
from megattn.pallas.sharded.spmd import sharded_backward, sharded_forward

Program = Callable[..., tuple[jax.Array, ...]]
Arguments = Sequence[jax.ShapeDtypeStruct | None]


def program(settings: Settings, split: Split | None, chip: str | None) -> Program:
    """A function of (q, k, v, q_ids, k_ids, seed, *captured) that returns (out, lse) and, if needed, max_logit.

    Given (out, lse, d_out, d_lse) as well, it returns (dq, dk, dv) and the trained inputs' gradients. What is absent is
    None. Ids are int32 [B, S], or the words of wider ones. Without a chip it runs in the interpreter.
    """
    target = INTERPRETER if chip is None else find_chip(chip)

    def run(q: Any, k: Any, v: Any, q_ids: Any, k_ids: Any, seed: Any, *rest: Any) -> tuple[jax.Array, ...]:
        shard, captured, saved = (
            settings.placed(q.shape),
            rest[: len(settings.captured)],
            rest[len(settings.captured) :],
        )
        problem = Problem(settings, target, shard.heads, shard.q_len, k.shape[2], interpret=chip is None)
        operands = Operands(q, k, v, *(x if x is None or x.ndim == 3 else x[:, None] for x in (q_ids, k_ids)))
        operands = operands._replace(seed=seed, captured=captured)
        if settings.shard is not None:
            place = Place((range(shard.first_query, shard.first_query + q.shape[2]),), (range(k.shape[2]),))
            problem = replace(problem, places=(place,))
            operands = operands._replace(shard=jnp.array([shard.first_row, shard.first_head, 0], jnp.int32))

        if split is None:
            results = backward(problem, operands, Saved(*saved)) if saved else forward(problem, operands)
        elif saved:
            results = sharded_backward(problem, split, operands, Saved(*saved))
        else:
            results = sharded_forward(problem, split, operands)
        return tuple(jax.tree.leaves(results))

    return run


@contextlib.contextmanager
def lowering(arguments: Arguments) -> Iterator[None]:
    """Sets JAX up to lower a program of these arguments, and puts its settings back afterwards."""
    wide = any(x is not None and x.dtype.itemsize == 8 for x in arguments)
    with offline_tpu, jax_compat.older_mosaic_ir, jax_compat.use_x64(wide):
        yield


def default_platform() -> str:
    """What JAX lowers for when nobody names a platform."""
    device = jax.default_device.value
    with offline_tpu:
        return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def lower(run: Program, arguments: Arguments, platform: str) -> jax.stages.Lowered:
    with lowering(arguments):
        return jax.jit(run, keep_unused=True).trace(*arguments).lower(lowering_platforms=(platform,))


def lower_to_hlo(run: Program, arguments: Arguments, platform: str, split: Split | None) -> bytes:
    """A serialised HloModuleProto whose parameters are the arguments that are not None."""
    with jax_compat.use_shardy(False):  # torch_xla reads GSPMD's annotations, not Shardy's
        lowered = lower(run, arguments, platform)
        if split is not None and split.devices != tuple(sorted(split.devices)):
            jax_compat.renumber_devices(lowered.compiler_ir("stablehlo"), split.devices)
        hlo: Any = lowered.compiler_ir("hlo")
        return bytes(hlo.as_serialized_hlo_module_proto())


def compile_for_cpu(run: Program, arguments: Arguments) -> Callable[[list[Any]], Sequence[jax.Array]]:
    """A function of the arguments that are not None, as any arrays that speak DLPack."""
    with offline_tpu, jax.default_device(jax.devices("cpu")[0]):
        compiled = lower(run, arguments, "cpu").compile()

    def call(given: list[Any]) -> Sequence[jax.Array]:
        arrays = map(jax.dlpack.from_dlpack, given)
        with jax_compat.use_x64(True):
            results: Sequence[jax.Array] = compiled(*(None if x is None else next(arrays) for x in arguments))
        return results

    return call


def struct(shape: Sequence[int], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)
