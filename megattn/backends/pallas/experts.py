"""Splices the experts' programs into torch_xla's graph. A matmul is first checked on the device, and may fall back."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from megattn.backends.pallas.bridges import Runner, Signature, as_hlo
from megattn.backends.self_check import gate
from megattn.core.groups import Grouped
from megattn.core.schedule import CACHE_SIZE
from megattn.core.split import Split
from megattn.hardware import devices

_TOLERANCES = {2: 2e-2, 4: 1e-4}  # of the largest result, by the bytes in a number


def run(name: str, options: tuple[Any, ...], split: Split | None, *tensors: Tensor) -> list[Tensor]:
    signature = tuple((x.shape, x.dtype) for x in tensors)
    found = _traced(name, options, split, devices.tpu_chip("xla"), signature)(list(tensors))
    return [found] if isinstance(found, Tensor) else found


@functools.lru_cache(CACHE_SIZE)
def _traced(name: str, options: tuple[Any, ...], split: Split | None, chip: str | None, signature: Signature) -> Runner:
    def make() -> Any:
        from megattn.pallas.experts import program

        return program(name, options, split, chip)

    return as_hlo(make, signature, chip, split)


def multiply(x: Tensor, sizes: Tensor, other: Tensor, transposed: bool, split: Split | None) -> Tensor:
    """`other` holds a matrix for each group. If it holds rows instead, the result is each group's x.T @ other."""
    shards, of_weights = 1 if split is None else split.shards(split.batch), other.dim() == 2
    outputs = other.shape[1 if of_weights or transposed else 2]
    problem = Grouped(len(x) // shards, len(sizes) // shards, x.shape[1], outputs, x.itemsize, of_weights)
    is_kernel = not gate.is_on("xla") or _kernel_is_right(problem, transposed, x.dtype)
    return _multiply(x, sizes, other, transposed, split, is_kernel, None)


def _multiply(
    x: Tensor, sizes: Tensor, other: Tensor, transposed: bool, split: Split | None, is_kernel: bool, tiles: Any
) -> Tensor:
    if other.dim() == 2:
        return run("gradient", (is_kernel, tiles), split, x, sizes, other)[0]
    return run("matmul", (is_kernel, tiles, transposed), split, x, sizes, other)[0]


@functools.cache
def _kernel_is_right(problem: Grouped, transposed: bool, dtype: torch.dtype) -> bool:
    """Tries the call's own tiles on a few groups, of which one is empty and two share a tile."""
    height, random = problem.tiles[0], torch.Generator().manual_seed(0)
    sizes = [height // 2 + 3, 0, 2 * height, height // 2 - 3]
    matrix = (problem.outputs, problem.inputs) if transposed else (problem.inputs, problem.outputs)
    shapes = (3 * height, problem.inputs), (3 * height, problem.outputs) if problem.of_weights else (4, *matrix)
    x, other = (torch.randn(shape, generator=random).to(dtype) for shape in shapes)
    if problem.of_weights:
        want = torch.stack([a.float().T @ b.float() for a, b in zip(x.split(sizes), other.split(sizes), strict=True)])
    else:
        pairs = zip(x.split(sizes), other.mT if transposed else other, strict=True)
        want = torch.cat([a.float() @ b.float() for a, b in pairs])

    def fault(is_kernel: bool) -> str | None:
        given = [each.to("xla") for each in (x, torch.tensor(sizes, dtype=torch.int32), other)]
        try:
            got = _multiply(given[0], given[1], given[2], transposed, None, is_kernel, problem.tiles).cpu()
        except Exception as error:  # A compiler can fail in any way.
            return f"failed ({str(error).strip().splitlines()[0]})"
        error_size = float((got - want).abs().nan_to_num(math.inf).max() / want.abs().max())
        return None if error_size <= _TOLERANCES[problem.itemsize] else f"is off by {error_size:.2g}"

    if (first := fault(True)) is None:
        return True
    if (second := fault(False)) is not None:
        raise RuntimeError(f"the experts' kernel {first} for {problem}, and XLA's ragged dot {second}: report this")
    warnings.warn(f"The experts' kernel {first} for {problem}, so XLA's ragged dot takes its place.", stacklevel=1)
    return False
