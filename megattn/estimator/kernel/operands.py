"""Computes the operands of each Pallas kernel in a function, as far as they follow from concrete arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

Operands = list[np.ndarray | None]  # None stands for an operand whose value is unknown
_CALLS = ("jit", "pjit", "closed_call", "custom_vjp_call", "custom_jvp_call")
_LARGEST_OPERAND, _LARGEST_VALUE = 1 << 20, 1 << 24  # both limits count elements


def kernel_operands(fn: Callable[..., Any], args: Sequence[Any]) -> list[tuple[str, Operands]]:
    """Returns the name and the operands of each kernel that `fn` calls, in program order."""
    closed = jax.make_jaxpr(fn)(*args)
    found: list[tuple[str, Operands]] = []
    _walk(closed.jaxpr, closed.consts, [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in args], found)
    return found


def _walk(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any], found: list[tuple[str, Operands]]) -> list[Any]:
    """Evaluates the equations of `jaxpr` whose inputs are all known, and appends each kernel call to `found`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=False))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values.get(var)

    for eqn in jaxpr.eqns:
        ins, outs = [read(var) for var in eqn.invars], []
        inner = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
        if eqn.primitive.name == "pallas_call":
            name = eqn.params.get("name") or inner.debug_info.func_name
            found.append((name, [None if x is None or np.size(x) > _LARGEST_OPERAND else np.asarray(x) for x in ins]))
        elif eqn.primitive.name in _CALLS:
            outs = _walk(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), ins, found)
        elif all(x is not None for x in ins) and all(var.aval.size <= _LARGEST_VALUE for var in eqn.outvars):
            result = eqn.primitive.bind(*ins, **eqn.params)
            outs = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, outs, strict=False))
    return [read(var) for var in jaxpr.outvars]
