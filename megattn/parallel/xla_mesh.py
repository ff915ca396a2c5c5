"""Sharding on a torch_xla mesh, for the back ends that are made of plain torch ops and that XLA can partition."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.parallel import Sharding, split_of
from megattn.parallel.reordering import reordered, repeat_kv_heads

_ROW_AXES, _HEAD_AXES = ("dcn", "replica", "data", "dp", "batch", "fsdp"), ("tensor", "model", "tp")


def check(q: Tensor) -> None:
    if q.device.type != "xla":
        raise ValueError(f"sharding has a torch_xla mesh, but q is on {q.device}: move the tensors to 'xla'")
    if not _in_spmd_mode():
        raise ValueError("sharding needs SPMD mode: call torch_xla.runtime.use_spmd() before making any XLA tensor")


def found_sharding(batch: int, heads: int) -> Sharding | None:
    """Returns a sharding over torch_xla's global mesh, for a layer that was given none. Warns if chips are left idle.

    The usual names say which axes split rows and which split heads. Any other split would give the same result.
    """
    if not _has_several_chips():
        return None
    from torch_xla.distributed.spmd import get_global_mesh

    mesh = None if torch.compiler.is_dynamo_compiling() else get_global_mesh()
    sizes: dict[str, int] = dict(mesh.shape()) if mesh is not None and mesh.axis_names else {}
    rows, groups = ([axis for axis in sizes if axis in names] for names in (_ROW_AXES, _HEAD_AXES))
    rows, groups = (x * (n % math.prod(map(sizes.__getitem__, x)) == 0) for x, n in ((rows, batch), (groups, heads)))
    if mesh is None or math.prod(map(sizes.__getitem__, rows + groups)) < mesh.size():
        _warn_of_no_sharding()
    return Sharding(mesh, rows, groups) if rows or groups else None


@torch.compiler.assume_constant_result
def _has_several_chips() -> bool:
    from torch_xla import runtime

    return bool(runtime.is_spmd() and runtime.global_runtime_device_count() > 1)


@torch.compiler.assume_constant_result
def _warn_of_no_sharding() -> bool:
    warnings.warn(
        "megattn's attention has no sharding for this SPMD mesh, so several chips may each compute all of it: pass "
        "sharding=megattn.Sharding(mesh, batch=..., heads=...) to swap_attention or to SparseSelfAttention",
        stacklevel=1,
    )
    return True


def attend(backend: Callable[[Call], Result], call: Call, sharding: Sharding) -> Result:
    """Puts the operands in natural order, annotates them, and leaves the collectives to XLA."""
    from torch_xla.distributed.spmd import mark_sharding_with_gradients

    split, operands = split_of(sharding), call.operands

    def annotated(x: Tensor, sequence: tuple[str, ...]) -> Any:
        # The product is a new tensor, free of any annotation that the caller's has. XLA removes it.
        axes = (split.batch or None, split.heads or None, sequence or None, None)
        return mark_sharding_with_gradients(reordered(x, 2, split, natural=True) * 1, sharding.mesh, axes)

    k, v = (annotated(repeat_kv_heads(x, split), ()) for x in (call.k, call.v))
    q_ids, k_ids = (
        None if x is None else reordered(x, 1, split, natural=True) for x in (operands.q_ids, operands.k_ids)
    )
    # These and their gradients stay whole, since XLA partitions their scatter wrongly on some permuted meshes.
    captured = tuple(mark_sharding_with_gradients(x * 1, sharding.mesh, (None,) * 4) for x in operands.captured)
    if (x := operands.selection) is not None:
        x = x if x.shape[1] == 1 else repeat_kv_heads(x, split)
        operands = operands._replace(selection=reordered(x, 2, split, natural=True))
    q = annotated(call.q, split.sequence)
    operands = operands._replace(q=q, k=k, v=v, q_ids=q_ids, k_ids=k_ids, captured=captured)
    result = backend(Call(call.settings._replace(split=None), operands))
    return Result(*(None if x is None else reordered(x, 2, split, natural=False) for x in result))


@torch.compiler.assume_constant_result
def _in_spmd_mode() -> bool:
    from torch_xla import runtime

    return bool(runtime.is_spmd())
