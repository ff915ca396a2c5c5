"""One device's forward and backward pass, on the dense kernels, on the gathering ones or on both."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp

from megattn.core.operands import Operands
from megattn.masks.selection import Parted
from megattn.pallas.gathered import passes as gathered
from megattn.pallas.gathered.config import worth_gathering
from megattn.pallas.kernel.backward import backward as dense_backward
from megattn.pallas.kernel.forward import forward as dense_forward
from megattn.pallas.kernel.launch import Launch
from megattn.pallas.merging import merged
from megattn.pallas.problem import Gradients, Outputs, Problem, Saved


def forward(problem: Problem, operands: Operands) -> Outputs:
    if (parts := worth_gathering(problem, operands)) is None:
        return dense_forward(problem, operands)
    found = gathered.forward(problem, parts, operands)
    if parts.beside is None:
        return found
    relative = problem.settings.has_relative_lse(operands.q.dtype)
    both = merged(found, dense_forward(*_beside(problem, parts, operands)), relative)
    return both._replace(out=both.out.astype(operands.q.dtype))


def backward(problem: Problem, operands: Operands, saved: Saved) -> Gradients:
    if (parts := worth_gathering(problem, operands)) is None:
        return dense_backward(problem, operands, saved)
    found = gathered.backward(problem, parts, operands, saved)
    if parts.beside is None:
        return found
    dq, dk, dv = map(jnp.add, found[:3], dense_backward(*_beside(problem, parts, operands), saved)[:3])
    return Gradients(dq, dk, dv)


def layout(problem: Problem, operands: Operands, backward: bool) -> list[str]:
    """Describes the kernels that a pass runs. Each tuned path that it takes is an entry of its own."""
    if (parts := worth_gathering(problem, operands)) is not None:
        own = ["gathering", *["native exp2"] * problem.has_native_exp2]
        return own if parts.beside is None else own[:1] + layout(*_beside(problem, parts, operands), backward)
    launch = Launch.prepare(problem, operands, backward)
    config, plan = launch.config, launch.plan
    taken = {
        f"{config.block_q} x {config.block_kv_sizes[0]} x {config.heads}": True,
        "streamed keys": config.streams,
        "tails": plan.slicing.tails,
        "partial masks": plan.slicing.has_partial_masks,
        "rows of ones": config.ones_under_values,
        "turned sums": config.turned_sums,
        "folding": config.fold_stride,
        "clearing": plan.tables.padding is not None,
        "native exp2": problem.has_native_exp2,
        "several ranges": plan.ranges_per_tile > 1,
        "RoPE": operands.angles is not None,
        "QK norm": operands.gains is not None,
    }
    return [name for name, is_taken in taken.items() if is_taken]


def _beside(problem: Problem, parts: Parted, operands: Operands) -> tuple[Problem, Operands]:
    """Returns the call for the pairs that the mask allows whatever is selected."""
    return replace(problem, settings=problem.settings._replace(mask=parts.beside)), operands._replace(selection=None)
