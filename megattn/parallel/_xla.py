"""Sharding on a torch_xla mesh."""

from __future__ import annotations

import torch
from torch import Tensor

from megattn.parallel._sharding import Sharding


def check(sharding: Sharding, q: Tensor) -> None:
    sharding._split.check(q.shape[0], q.shape[1])
    if q.device.type != "xla":
        raise ValueError(f"sharding has a torch_xla mesh, but q is on {q.device}: move the tensors to 'xla'")
    if not _in_spmd_mode():
        raise ValueError("sharding needs SPMD mode: call torch_xla.runtime.use_spmd() before making any XLA tensor")


def annotate(sharding: Sharding, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Annotated copies, from which XLA partitions a back end made of plain torch ops."""
    from torch_xla.distributed.spmd import mark_sharding_with_gradients

    copies = sharding._split.kv_copies(k.shape[1])
    k, v = (x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (k, v))
    spec = (sharding.batch or None, sharding.heads or None, None, None)
    # The product is a new tensor, free of any annotation that the caller's has. XLA removes it.
    return [mark_sharding_with_gradients(x * 1, sharding.mesh, spec) for x in (q, k, v)]


@torch.compiler.assume_constant_result
def _in_spmd_mode() -> bool:
    from torch_xla import runtime

    return bool(runtime.is_spmd())
