"""Runs a job's JAX program on torch tensors, tracing it once for each configuration and shape."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megattn._split import Split
from megattn.backends import _xla_compat
from megattn.backends._spelling import read
from megattn.schedule import CACHE_SIZE

Signature = tuple[tuple[torch.Size, torch.dtype] | None, ...]
Function = Callable[[list[Tensor]], list[Tensor]]


def run(job: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """`job` spells the arguments of `megattn.pallas._export.program`, and `tensors` are those of its result."""
    q_ids = tensors[3]
    if q_ids is not None and q_ids.dtype == torch.int64:
        # A program of its own, since the kernels cannot be lowered with JAX's 64-bit types on.
        tensors = (*tensors[:3], *_call(None, tensors[3:5]), *tensors[5:])
    return _call(job, tensors)


def _call(job: str | None, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    given = [x for x in tensors if x is not None]
    signature = tuple([None if x is None else (x.shape, x.dtype) for x in tensors])
    return traced(job, signature, not given[0].is_cpu)(given)


@functools.lru_cache(CACHE_SIZE)
def traced(job: str | None, signature: Signature, on_xla: bool) -> Function:
    """A job's program for these arguments. Without a job, the program that cuts int64 ids into words."""
    if importlib.util.find_spec("jax") is None:
        raise ImportError("backend 'pallas' needs JAX: run `pip install '.[xla]'` in megattn's checkout")
    with _xla_compat.sharing_the_tpu_with_jax() if on_xla else contextlib.nullcontext():
        from megattn.pallas import _export, _ids

        spec, split, chip = (None, None, None) if job is None else read(job)
        program = _ids.id_words if spec is None else _export.program(spec, split, chip)
        structs = [slot and _export.struct(slot[0], str(slot[1]).removeprefix("torch.")) for slot in signature]
        if not on_xla:
            return _on_cpu(_export.compile_for_cpu(program, structs))
        return _on_xla(program, structs, "cpu" if chip is None else "tpu", split)


def _on_xla(program: Callable[..., Any], structs: list[Any], platform: str, split: Split | None) -> Function:
    """Splices the program's HLO into torch_xla's graph."""
    from torch_xla.core import xla_builder

    from megattn.pallas import _export

    computation = xla_builder.computation_from_module_proto(
        "megattn", _export.lower_to_hlo(program, structs, platform, split)
    )
    function: Function = xla_builder.xla_computation_as_func(computation, "megattn")
    return function


def _on_cpu(compiled: Callable[[list[Any]], Sequence[Any]]) -> Function:
    """Copies both ways, since each framework takes a buffer to be its own: JAX's never change, and torch's may."""

    def call(given: list[Tensor]) -> list[Tensor]:
        results = compiled([x.detach().clone(memory_format=torch.contiguous_format) for x in given])
        return [torch.from_dlpack(x).clone() for x in results]

    return call
