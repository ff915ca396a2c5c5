"""Runs the gathering kernels over one device's keys, one section at a time if they do not all fit VMEM."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from megattn.core.operands import Operands
from megattn.core.settings import LOG2_E
from megattn.masks.selection import Parted
from megattn.pallas.gathered import kernels, tables
from megattn.pallas.gathered.config import choose
from megattn.pallas.gathered.scores import Fixed, Inputs
from megattn.pallas.kernel.launch import cleared, pad, pad_heads
from megattn.pallas.merging import merged
from megattn.pallas.problem import Gradients, Outputs, Problem, Saved


class _Pass:
    """What is the same for all of a pass's sections."""

    def __init__(self, problem: Problem, parts: Parted, operands: Operands, backward: bool) -> None:
        self.problem = replace(problem, settings=problem.settings._replace(mask=parts.within))
        self.operands, self.size = operands, parts.chosen.block_size
        self.config = choose(problem, parts, operands, backward)
        self.relative = problem.settings.has_relative_lse(operands.q.dtype)
        self.q = self.bundled(pad_heads(cleared(operands.q, operands.q_ids), 1))
        self.dtype = self.q.dtype if self.config.sections == 1 else jnp.float32

    def bundled(self, x: jax.Array, fill: float = 0) -> jax.Array:
        return tables.in_bundles(x, self.config, self.operands.k.shape[1], fill)

    def unbundled(self, x: jax.Array) -> jax.Array:
        return tables.from_bundles(x, self.config, *self.operands.q.shape[1:3])

    def over_sections(
        self, notes: tables.Notes, run: Callable[..., tuple[Any, Any]], join: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """`run(fixed, scalars, inputs)` gives a section's results for the queries, which `join` folds, and those for
        its keys, which are stacked.
        """
        config, operands = self.config, self.operands
        notes, of_keys = (
            tables.row_notes(self.problem, operands, config) | notes,
            tables.key_notes(self.problem, operands),
        )
        fixed = Fixed(self.problem, config, {name: x.dtype for name, x in notes.items()}, tuple(of_keys), self.relative)
        stacked = tables.stacked(notes)

        def cut(x: jax.Array, axis: int) -> jax.Array:
            x = pad(x, axis, config.sections * config.section)
            return jnp.moveaxis(x.reshape(*x.shape[:axis], config.sections, -1, *x.shape[axis + 1 :]), axis, 0)

        def on_section(section: Any) -> tuple[Any, Any]:
            first, k, v, key_notes = section
            table = tables.window_table(operands.selection, self.size, config, first, self.problem.key_stop)
            inputs = Inputs(table, stacked, self.q, k, v, tuple(map(tables.overlapping, key_notes)))
            return run(fixed, {"first_key": first[None], **operands.scalars()}, inputs)

        k, v = (cut(pad_heads(cleared(x, operands.k_ids), 1), 2) for x in (operands.k, operands.v))
        firsts = jnp.arange(config.sections, dtype=jnp.int32) * config.section
        sections = firsts, k, v, [cut(x, 1) for x in of_keys.values()]
        total, first = on_section(jax.tree.map(lambda x: x[0], sections))
        if config.sections == 1:
            return total, jax.tree.map(lambda x: x[None], first)

        def fold(total: Any, section: Any) -> tuple[Any, Any]:
            for_queries, for_keys = on_section(section)
            return join(total, for_queries), for_keys

        total, later = lax.scan(fold, total, jax.tree.map(lambda x: x[1:], sections))
        return total, jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), first, later)


def forward(problem: Problem, parts: Parted, operands: Operands) -> Outputs:
    own = _Pass(problem, parts, operands, backward=False)

    def run(fixed: Fixed, scalars: kernels.Scalars, inputs: Inputs) -> tuple[Outputs, None]:
        out, row_max, total = kernels.forward(fixed, scalars, inputs, own.dtype)
        lse, row_max = jnp.log(total) * LOG2_E, jnp.where(total == 0, -math.inf, row_max)
        statistics = (lse, row_max) if own.relative else (lse + row_max, row_max * (1 / LOG2_E))
        return Outputs(out, *(x[:, :, None] for x in statistics)), None

    (out, *statistics), _ = own.over_sections({}, run, lambda total, part: merged(total, part, own.relative))
    lse, max_logit = (own.unbundled(x[:, :, 0])[:, :, None] for x in statistics)
    out = own.unbundled(out)[..., : operands.v.shape[3]].astype(operands.q.dtype)
    return Outputs(out, lse, max_logit if problem.settings.returns_max(operands.q.dtype) else None)


def backward(problem: Problem, parts: Parted, operands: Operands, saved: Saved) -> Gradients:
    own, sees_key = _Pass(problem, parts, operands, backward=True), saved.lse[:, :, 0] != -math.inf
    delta = (saved.out.astype(jnp.float32) * saved.d_out.astype(jnp.float32)).sum(3)
    delta = delta if saved.d_lse is None else delta - saved.d_lse[:, :, 0]
    notes: tables.Notes = {
        "delta": own.bundled(jnp.where(sees_key, delta, 0.0)),
        "lse": own.bundled(jnp.where(sees_key, saved.lse[:, :, 0], 0.0), math.inf),  # A padded row has weights of 0.
    }
    if own.relative:
        notes["row_max"] = own.bundled(jnp.where(sees_key, saved.max_logit[:, :, 0], 0.0))
    d_out = own.bundled(pad_heads(jnp.where(sees_key[..., None], saved.d_out, 0), 1))

    def run(fixed: Fixed, scalars: kernels.Scalars, inputs: Inputs) -> tuple[jax.Array, list[jax.Array]]:
        dq, *for_keys = kernels.backward(fixed, scalars, inputs, d_out, own.dtype)
        return dq, for_keys

    dq, for_keys = own.over_sections(notes, run, jnp.add)
    dk, dv = (rearrange(x, "n b g s d -> b g (n s) d") for x in for_keys)
    found = own.unbundled(dq), dk * problem.settings.scale, dv
    dq, dk, dv = (
        dx[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for dx, x in zip(found, operands[:3], strict=True)
    )
    return Gradients(dq, dk, dv)
