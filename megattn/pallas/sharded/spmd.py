"""The two passes as functions of whole arrays: each device of a mesh runs the kernels on its own shard."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from megattn.core.operands import Operands
from megattn.core.split import Split
from megattn.pallas.jax_compat import mesh_of
from megattn.pallas.kernel.launch import pad
from megattn.pallas.problem import Gradients, Outputs, Problem, Saved
from megattn.pallas.sharded.context import AllGather, Local, Ulysses
from megattn.pallas.sharded.ring import Ring

Axes = tuple[str, ...]
_STRATEGIES = {"all_gather": AllGather, "ring": Ring, "ulysses": Ulysses}


def sharded_forward(problem: Problem, split: Split, operands: Operands) -> Outputs:
    rows, stats = _specs(split)
    specs = Outputs(rows, stats, stats if problem.settings.returns_max(operands.q.dtype) else None)
    out, *statistics = _on_shards(problem, split, _strategy(problem, split).forward, operands, specs)
    return Outputs(out[:, :, : problem.q_len], *(x if x is None else x[..., : problem.q_len] for x in statistics))


def sharded_backward(problem: Problem, split: Split, operands: Operands, saved: Saved) -> Gradients:
    """Every device gets the whole gradient of a captured input, unless that input has a value for every pair.

    These gradients go on into a scatter, which XLA partitions wrongly on some permuted meshes. On a permuted mesh, all
    of them are therefore whole.
    """
    (rows, _), in_order = _specs(split), split.devices == tuple(sorted(split.devices))
    working = split.batch + split.heads + split.sequence
    holders = [_captured_axes(split, operands.captured[place]) for place in problem.settings.trained()]
    stay_split = [in_order and problem.settings.captured[place].along == "pair" for place in problem.settings.trained()]

    def summed(shard: jax.Array, place: int, x: jax.Array, held: tuple[Axes, Axes], stays: bool) -> jax.Array:
        if stays:
            return lax.psum(x, tuple(axis for axis in working if axis not in held[0] + held[1]))
        first_head = shard[1] + (shard[2] * x.shape[1] if split.strategy == "ulysses" else 0)
        starts = shard[0] if held[0] else 0, first_head if held[1] else 0, 0, 0
        return lax.psum(lax.dynamic_update_slice(jnp.zeros(shapes[place], x.dtype), x, starts), working)

    def local(operands: Operands, saved: Saved) -> Gradients:
        found = _strategy(problem, split).backward(operands, saved)
        sums = map(
            partial(summed, operands.mesh_position), problem.settings.trained(), found.captured, holders, stay_split
        )
        return found._replace(captured=tuple(sums), gains=lax.psum(found.gains, working))

    shapes = [x.shape for x in operands.captured]
    specs = tuple(_spec_of(held) if stays else P() for held, stays in zip(holders, stay_split, strict=True))
    dq, dk, dv, *rest = _on_shards(problem, split, local, operands, Gradients(rows, rows, rows, specs, P()), saved)
    if dk.shape[1] != operands.k.shape[1]:
        dk, dv = (x.reshape(*operands.k.shape[:2], -1, *x.shape[2:]).sum(2, jnp.float32) for x in (dk, dv))
    dk, dv = (x[:, :, : problem.k_len].astype(dq.dtype) for x in (dk, dv))
    return Gradients(dq[:, :, : problem.q_len], dk, dv, *rest)


def _captured_axes(split: Split, x: jax.Array) -> tuple[Axes, Axes]:
    """Returns the mesh axes that split a captured input's rows and its heads. Every device holds all its tokens."""
    return split.batch if x.shape[0] > 1 else (), split.head_axes if x.shape[1] > 1 else ()


def _spec_of(held: tuple[Axes, Axes]) -> P:
    return P(*(axes or None for axes in held))


def _strategy(problem: Problem, split: Split) -> Local:
    return (_STRATEGIES[split.strategy] if split.shards(split.sequence) > 1 else Local)(problem, split)


def _specs(split: Split) -> tuple[P, P]:
    """Returns the partition specs for [B, H, S, size] and for [B, H, 1, S]."""
    batch, heads, sequence = split.batch or None, split.heads or None, split.sequence or None
    return P(batch, heads, sequence), P(batch, heads, None, sequence)


def _on_shards(
    problem: Problem, split: Split, local: Callable[..., Any], operands: Operands, out_specs: Any, *saved: Saved
) -> Any:
    """Runs `local(operands, *saved)` in a manual region. Outside one, every device would run the whole kernel."""
    multiple = split.length_multiple if split.shards(split.sequence) > 1 else 1
    copies = split.kv_copies(operands.k.shape[1])
    k, v = (jnp.repeat(x, copies, axis=1) if copies > 1 else x for x in (operands.k, operands.v))
    by_group = operands.selection is not None and operands.selection.shape[1] > 1
    if by_group and copies > 1:
        operands = operands._replace(selection=jnp.repeat(operands.selection, copies, axis=1))
    operands = operands._replace(k=k, v=v, mesh_position=_shard_table(split, *operands.q.shape[:2]))
    operands = operands.map_queries(lambda x, axis: pad(x, axis, multiple))
    operands = operands.map_keys(lambda x, axis: pad(x, axis, multiple))

    (rows, stats), ids = _specs(split), P(split.batch or None, None, split.sequence or None)
    captured = tuple(_spec_of(_captured_axes(split, x)) for x in operands.captured)
    others = dict.fromkeys((*operands.scalars(), "gains"), P()) | {"angles": ids}
    specs = Operands(
        rows, rows, rows, ids, ids, captured, mesh_position=rows, selection=rows if by_group else ids, **others
    )
    return jax.shard_map(
        lambda x, *rest: local(x._replace(mesh_position=x.mesh_position.reshape(-1)), *rest),
        mesh=mesh_of(problem.chip, split.axis_sizes, split.axis_names),
        in_specs=(specs, *[Saved(rows, stats, rows, stats, stats)] * len(saved)),
        out_specs=out_specs,
        check_vma=False,
    )(operands, *(each.map(lambda x, axis: pad(x, axis, multiple)) for each in saved))


def _shard_table(split: Split, batch: int, heads: int) -> jax.Array:
    """Returns each device's first batch row, first head and sequence shard.

    A device reads them from its own shard of this table, which stays right however the mesh orders its devices.
    """
    firsts = [
        np.arange(0, size, size // split.shards(axes)) for size, axes in ((batch, split.batch), (heads, split.heads))
    ]
    grid = np.meshgrid(*firsts, np.arange(split.shards(split.sequence)), indexing="ij")
    return jnp.asarray(np.stack(grid, axis=-1), jnp.int32)
