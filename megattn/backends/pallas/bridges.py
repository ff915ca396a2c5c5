"""Runs a job's JAX program on torch tensors. Each program is traced once for each job and shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megattn.backends.custom_op import OpJob
from megattn.backends.self_check import gate
from megattn.backends.self_check.outline import Dims, Outline
from megattn.common.imports import installed
from megattn.core.schedule import CACHE_SIZE
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.hardware import xla_compat

Signature = tuple[tuple[torch.Size, torch.dtype], ...]
Runner = Callable[[list[Tensor]], list[Tensor]]
_IDS = ("q_ids", "k_ids")  # A job with only these operands cuts int64 ids into int32 words.


def run(job: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a serialized OpJob on its operands. If the backward pass's inputs follow them, it runs that pass."""
    tensors, names = list(tensors), deserialize(job).names
    if "q_ids" in names and tensors[at := names.index("q_ids")].dtype == torch.int64:
        # This takes a program of its own, since the kernels cannot be lowered with JAX's 64-bit types on.
        tensors[at : at + 2] = _call(_job_for_ids(job), tensors[at : at + 2])
    return _call(job, tensors)


def program_of(job: OpJob) -> Callable[..., Any]:
    """Returns a new JAX function of the job's flat arrays. This loads JAX."""
    from megattn.pallas import export, problem

    return problem.id_words if job.names == _IDS else export.program(job.settings, job.names, job.chip)


@functools.lru_cache(CACHE_SIZE)
def _job_for_ids(job: str) -> str:
    return serialize(deserialize(job)._replace(settings=Settings(), names=_IDS))


def _call(job: str, tensors: list[Tensor]) -> list[Tensor]:
    return traced(job, tuple([(x.shape, x.dtype) for x in tensors]), tensors[0].device.type)(tensors)


@functools.lru_cache(CACHE_SIZE)
def traced(text: str, signature: Signature, device_type: str) -> Runner:
    """Returns a job's program as a function of torch tensors."""
    job = deserialize(text)
    if not installed("jax"):
        extra = "torch-tpu" if device_type == "tpu" else "xla"
        raise ImportError(f"backend {job.backend!r} needs JAX: run `pip install '.[{extra}]'` in megattn's checkout")
    if job.names != _IDS and gate.is_on(device_type):
        gate.confirm(outline_of(job, signature), device_type)
    return (_through_call_jax if job.backend == "pallas_call_jax" else BY_DEVICE[device_type])(job, signature)


def outline_of(job: OpJob, signature: Signature) -> Outline:
    """Describes the call that a program serves. Ids that have an axis of words were int64."""
    dims = [
        Dims(shape[::2], "int64")
        if name in _IDS and len(shape) == 3
        else Dims(shape, str(dtype).removeprefix("torch."))
        for name, (shape, dtype) in zip(job.names, ((tuple(shape), dtype) for shape, dtype in signature), strict=False)
    ]
    return Outline.of(job.backend, job.settings, job.names, dims, trains=len(signature) > len(job.names))


def _as_hlo(job: OpJob, signature: Signature) -> Runner:
    return as_hlo(functools.partial(program_of, job), signature, job.chip, job.settings.split)


def as_hlo(make: Callable[[], Any], signature: Signature, chip: str | None, split: Split | None) -> Runner:
    """Splices the HLO of the program that `make` returns into torch_xla's graph."""
    with xla_compat.sharing_the_tpu_with_jax():
        from torch_xla.core import xla_builder

        from megattn.pallas import export

        hlo = export.lower_to_hlo(make(), _structs(signature), "cpu" if chip is None else "tpu", split)
    computation = xla_builder.computation_from_module_proto("megattn", hlo)
    function: Runner = xla_builder.xla_computation_as_func(computation, "megattn")
    return function


def _through_call_jax(job: OpJob, signature: Signature) -> Runner:
    """Runs the program through torch_xla's call_jax.

    call_jax caches by a function's identity, and reuses the structure of its last output. So each shape gets a function
    of its own.
    """
    if not installed("flax"):
        raise ImportError(
            "backend 'pallas_call_jax' needs flax, which torch_xla's call_jax imports: "
            "run `pip install '.[call-jax]'` in megattn's checkout"
        )
    with xla_compat.sharing_the_tpu_with_jax():
        from torch_xla.core.xla_builder import call_jax

        from megattn.pallas import export

        program, platform = program_of(job), export.default_platform()
    if job.chip is not None and platform != "tpu":
        raise RuntimeError(
            f"backend 'pallas_call_jax' lowers for JAX's default device, which is a {platform} and not the TPU "
            f"{job.chip}: unset JAX_PLATFORMS on a TPU, or use backend='pallas'"
        )
    return _lowering_as_it_runs(lambda arguments: call_jax(program, tuple(arguments)), signature)


def _through_jax_op(job: OpJob, signature: Signature) -> Runner:
    from megattn.backends.pallas.torch_tpu import operator_for

    return _lowering_as_it_runs(functools.partial(operator_for(program_of), serialize(job)), signature)


def _lowering_as_it_runs(function: Callable[[list[Any]], Sequence[Tensor]], signature: Signature) -> Runner:
    """Wraps a bridge that lowers its program at a time of its own choosing, so that JAX is set up for that."""
    from megattn.pallas import export

    structs = _structs(signature)

    def call(given: list[Tensor]) -> list[Tensor]:
        with export.lowering(structs):
            return list(function(given))

    return call


def _on_cpu(job: OpJob, signature: Signature) -> Runner:
    """Runs the program in Pallas's interpreter.

    Arrays are copied both ways, since JAX assumes that a buffer never changes and torch may write to one.
    """
    from megattn.pallas import export

    compiled = export.compile_for_cpu(program_of(job), _structs(signature))

    def call(given: list[Tensor]) -> list[Tensor]:
        results = compiled([x.detach().clone(memory_format=torch.contiguous_format) for x in given])
        return [torch.from_dlpack(x).clone() for x in results]

    return call


def _structs(signature: Signature) -> list[Any]:
    from megattn.pallas import export

    return [export.struct(shape, str(dtype).removeprefix("torch.")) for shape, dtype in signature]


BY_DEVICE = {"xla": _as_hlo, "tpu": _through_jax_op, "cpu": _on_cpu}
