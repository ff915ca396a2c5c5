"""The two passes as functions of whole arrays: each device of a mesh runs the kernels on its own shard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from megattn._split import Split
from megattn.pallas._backward import backward
from megattn.pallas._forward import forward
from megattn.pallas._problem import Gradients, Operands, Outputs, Problem


def sharded_forward(problem: Problem, split: Split | None, operands: Operands) -> Outputs:
    if split is None:
        return forward(problem, operands)
    return _on_shards(split, lambda x: forward(problem, x), operands, (), _output_specs(problem, split))


def sharded_backward(
    problem: Problem, split: Split | None, operands: Operands, outputs: Outputs, d_out: jax.Array, d_lse: jax.Array | None
) -> Gradients:
    if split is None:
        return backward(problem, operands, outputs, d_out, d_lse)
    rows, stats, _ = _output_specs(problem, split)
    more = (outputs, Outputs(rows, stats, None)), (d_out, rows), (d_lse, stats)
    dq, dk, dv = _on_shards(split, lambda *x: backward(problem, *x), operands, more, Gradients(rows, rows, rows))
    if dk.shape != operands.k.shape:
        dk, dv = (x.reshape(*operands.k.shape[:2], -1, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    return Gradients(dq, dk.astype(dq.dtype), dv.astype(dq.dtype))


def _output_specs(problem: Problem, split: Split) -> Outputs:
    rows = stats = P(split.batch or None, split.heads or None)
    return Outputs(rows, stats, stats if problem.spec.needs_max else None)


def _on_shards(
    split: Split, local: Callable[..., Any], operands: Operands, more: tuple[tuple[Any, Any], ...], out_specs: Any
) -> Any:
    """Runs `local(operands, *more)` in a manual region. Outside one, every device would run the whole kernel."""
    (batch, heads, _, _), copies = operands.q.shape, split.kv_copies(operands.k.shape[1])
    k, v = (jnp.repeat(x, copies, axis=1) if copies > 1 else x for x in (operands.k, operands.v))
    # Each device finds its place in a sharded table, which stays right however the mesh orders its devices.
    firsts = np.arange(0, batch, batch // split.shards(split.batch)), np.arange(0, heads, heads // split.shards(split.heads))
    shards = np.stack(np.meshgrid(*firsts, [0], indexing="ij"), axis=-1).astype(np.int32)

    rows, ids = P(split.batch or None, split.heads or None), P(split.batch or None)
    return jax.shard_map(
        lambda x, *rest: local(x._replace(shard=x.shard.reshape(-1)), *rest),
        mesh=AbstractMesh(split.axis_sizes, split.axis_names),
        in_specs=(Operands(rows, rows, rows, ids, ids, P(), rows), *(spec for _, spec in more)),
        out_specs=out_specs,
        check_vma=False,
    )(operands._replace(k=k, v=v, shard=jnp.asarray(shards)), *(value for value, _ in more))
