"""Follows a JAX function to its Pallas kernels. It computes their operands, as far as those follow from concrete
arguments, and counts the HBM traffic of the operations around them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

Operands = list[np.ndarray | None]  # None stands for an operand whose value is unknown
_CALLS = ("jit", "pjit", "closed_call", "custom_vjp_call", "custom_jvp_call")
_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "name", "convert_element_type")
_LARGEST_VALUE, _LARGEST_MATMUL = 1 << 24, 1 << 20  # both limits count elements


class KernelCall(NamedTuple):
    name: str
    operands: Operands
    equation: Any


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    is_stored: bool  # If not, XLA is taken to compute it within the next operation.


class _Array(NamedTuple):
    buffer: _Buffer
    value: Any = None


class Trace:
    """One run of a function. Everything between two kernels is taken to fuse into one pass over HBM.

    Attributes:
        kernels: Each call of a kernel, in order.
        traffic: The bytes that XLA's operations move.
        temporary: The bytes that reach HBM, and are neither an argument nor a result.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.kernels: list[KernelCall] = []
        self._read, self._written, self._made = set[_Buffer](), set[_Buffer](), set[_Buffer]()
        closed = jax.make_jaxpr(function)(*arguments)
        given = [_stored(x, None if isinstance(x, jax.ShapeDtypeStruct) else x) for x in jax.tree.leaves(arguments)]
        results = self._walk(closed, given)
        self._store(results)
        self.traffic = sum(buffer.nbytes for buffer in (*self._read, *self._written))
        self.temporary = sum(buffer.nbytes for buffer in (self._made | self._written) - {x.buffer for x in results})

    def _walk(self, closed: Any, arguments: Sequence[_Array]) -> list[_Array]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        arrays = dict(zip(jaxpr.invars, arguments, strict=True))
        arrays |= {var: _stored(var.aval, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}

        def read(var: Any) -> _Array:
            return _stored(var.aval, var.val) if isinstance(var, core.Literal) else arrays[var]

        for equation in jaxpr.eqns:
            arrays.update(zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: list[_Array]) -> list[_Array]:
        name, params, shapes = equation.primitive.name, equation.params, [var.aval for var in equation.outvars]
        if name in _CALLS:
            return self._walk(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "scan":
            return self._scan(params, inputs, shapes)
        if name in ("while", "cond"):
            raise ValueError("XLA control flow around the kernels cannot be estimated")
        if name == "dot_general" and shapes[0].size > _LARGEST_MATMUL:
            raise ValueError("a large matmul outside the kernels cannot be estimated from its HBM traffic")
        if name == "pallas_call":
            operands = [None if x.value is None else np.asarray(x.value) for x in inputs]
            self.kernels.append(
                KernelCall(params.get("name") or params["jaxpr"].debug_info.func_name, operands, equation)
            )
            self._store(inputs)
            results = list(map(_stored, shapes))
            self._made.update(x.buffer for x in results)
            return results

        values: Any = [None] * len(shapes)
        if all(x.value is not None for x in inputs) and all(x.size <= _LARGEST_VALUE for x in shapes):
            values = equation.primitive.bind(*(x.value for x in inputs), **params)
            values = values if equation.primitive.multiple_results else [values]
        order = list(params.get("permutation", ())[:-2])  # To swap the last two axes, XLA picks another layout.
        if name in _VIEWS and inputs[0].buffer.nbytes == _nbytes(shapes[0]) and order == list(range(len(order))):
            return [_Array(inputs[0].buffer, values[0])]
        self._read.update(x.buffer for x in inputs if x.buffer.is_stored)
        return [_Array(_Buffer(_nbytes(x), False), value) for x, value in zip(shapes, values, strict=True)]

    def _scan(self, params: dict[str, Any], inputs: list[_Array], shapes: list[Any]) -> list[_Array]:
        fixed, count, length = params["num_consts"], params["num_carry"], params["length"]
        carried, scanned = inputs[fixed : fixed + count], inputs[fixed + count :]
        self._store(inputs)
        for index in range(length)[:: -1 if params["reverse"] else 1]:
            slices = [
                _Array(_Buffer(x.buffer.nbytes // length, True), None if x.value is None else x.value[index])
                for x in scanned
            ]
            self._store(results := self._walk(params["jaxpr"], [*inputs[:fixed], *carried, *slices]))
            carried = results[:count]
        return [*carried, *map(_stored, shapes[count:])]

    def _store(self, arrays: Sequence[_Array]) -> None:
        self._written.update(x.buffer for x in arrays if not x.buffer.is_stored)


def _nbytes(like: Any) -> int:
    return int(math.prod(like.shape) * like.dtype.itemsize)


def _stored(like: Any, value: Any = None) -> _Array:
    return _Array(_Buffer(_nbytes(like), True), value)
