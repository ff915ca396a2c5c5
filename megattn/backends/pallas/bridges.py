"""Runs a job's JAX program on torch tensors, tracing it once for each configuration and shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megattn.backends.pallas.job import Job, read_job
from megattn.common.imports import installed
from megattn.core.schedule import CACHE_SIZE
from megattn.core.serialization import serialize
from megattn.hardware import xla_compat

Signature = tuple[tuple[torch.Size, torch.dtype] | None, ...]
Function = Callable[[list[Tensor]], list[Tensor]]


def run(job: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """`job` spells a Job, and `tensors` are the arguments of its program."""
    q_ids = tensors[3]
    if q_ids is not None and q_ids.dtype == torch.int64:
        # A program of its own, since the kernels cannot be lowered with JAX's 64-bit types on.
        tensors = (*tensors[:3], *_call(_for_ids(job), tensors[3:5]), *tensors[5:])
    return _call(job, tensors)


@functools.lru_cache(CACHE_SIZE)
def _for_ids(job: str) -> str:
    return serialize(read_job(job)._replace(settings=None, split=None))


def _call(job: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    given = [x for x in tensors if x is not None]
    signature = tuple([None if x is None else (x.shape, x.dtype) for x in tensors])
    return traced(job, signature, given[0].device.type)(given)


@functools.lru_cache(CACHE_SIZE)
def traced(text: str, signature: Signature, device_type: str) -> Function:
    """A job's program, as a function of the arguments that are not None."""
    job = read_job(text)
    if not installed("jax"):
        extra = "torch-tpu" if device_type == "tpu" else "xla"
        raise ImportError(f"backend {job.backend!r} needs JAX: run `pip install '.[{extra}]'` in megattn's checkout")
    return (_through_call_jax if job.backend == "pallas_call_jax" else BY_DEVICE[device_type])(job, signature)


def _as_hlo(job: Job, signature: Signature) -> Function:
    """Splices the program's HLO into torch_xla's graph."""
    with xla_compat.sharing_the_tpu_with_jax():
        from torch_xla.core import xla_builder

        from megattn.pallas import export

        hlo = export.lower_to_hlo(job.program(), _structs(signature), "cpu" if job.chip is None else "tpu", job.split)
    computation = xla_builder.computation_from_module_proto("megattn", hlo)
    function: Function = xla_builder.xla_computation_as_func(computation, "megattn")
    return function


def _through_call_jax(job: Job, signature: Signature) -> Function:
    """call_jax caches by a function's identity, and reuses its last output structure. Each one here has one shape."""
    if not installed("flax"):
        raise ImportError(
            "backend 'pallas_call_jax' needs flax, which torch_xla's call_jax imports: "
            "run `pip install '.[call-jax]'` in megattn's checkout"
        )
    with xla_compat.sharing_the_tpu_with_jax():
        from torch_xla.core.xla_builder import call_jax

        from megattn.pallas import export

        program, platform = job.program(), export.default_platform()
    if job.chip is not None and platform != "tpu":
        raise RuntimeError(
            f"backend 'pallas_call_jax' lowers for JAX's default device, which is a {platform} and not the TPU "
            f"{job.chip}: unset JAX_PLATFORMS on a TPU, or use backend='pallas'"
        )
    return _lowering_as_it_runs(lambda arguments: call_jax(program, tuple(arguments)), signature)


def _through_jax_op(job: Job, signature: Signature) -> Function:
    from megattn.backends.pallas.torch_tpu import run_job

    return _lowering_as_it_runs(functools.partial(run_job, serialize(job)), signature)


def _lowering_as_it_runs(function: Callable[[list[Any]], Sequence[Tensor]], signature: Signature) -> Function:
    """For a bridge that takes every argument, None included, and lowers the program when it sees fit."""
    from megattn.pallas import export

    structs = _structs(signature)

    def call(given: list[Tensor]) -> list[Tensor]:
        tensors = iter(given)
        with export.lowering(structs):
            return list(function([slot and next(tensors) for slot in signature]))

    return call


def _on_cpu(job: Job, signature: Signature) -> Function:
    """Copies both ways, since each framework takes a buffer to be its own: JAX's never change, and torch's may."""
    from megattn.pallas import export

    compiled = export.compile_for_cpu(job.program(), _structs(signature))

    def call(given: list[Tensor]) -> list[Tensor]:
        results = compiled([x.detach().clone(memory_format=torch.contiguous_format) for x in given])
        return [torch.from_dlpack(x).clone() for x in results]

    return call


def _structs(signature: Signature) -> list[Any]:
    from megattn.pallas import export

    return [slot and export.struct(slot[0], str(slot[1]).removeprefix("torch.")) for slot in signature]


BY_DEVICE = {"xla": _as_hlo, "tpu": _through_jax_op, "cpu": _on_cpu}
