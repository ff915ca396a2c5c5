"""Finds where a module's own code names an attention function, under whatever alias.

This only says where to look. Whether the function is really called shows when the module runs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from megattn import drop_in
from megattn.integrations.switch import Switch

_LIBRARIES = {"torch", "torch_xla", "torch_tpu", "megattn"}
_CLOSED = {*_LIBRARIES, "numpy", "einops", "transformers", *sys.stdlib_module_names}  # Their code is not followed.


class Reference(NamedTuple):
    value: Any
    rebind: Callable[[Any], None] | None = None  # It puts another value in this one's place.


def _has_drop_in(function: Any) -> bool:
    """Goes by the name and the package. flash-attn 3, and the copies on the Hub, have modules of their own."""
    function = function.original if isinstance(function, Switch) else function
    if not inspect.isroutine(function) or getattr(function, "__name__", "") not in drop_in.__all__:
        return False
    package = (function.__module__ or "").partition(".")[0]
    return "flash_attn" in package or package in _LIBRARIES


def references(module: nn.Module) -> list[Reference]:
    """Follows the names in `forward` through methods, functions and namespaces, but not into the module's children."""
    found, seen = list[Reference](), set[tuple[Any, int]]()
    waiting: list[tuple[Reference, Any]] = [(each, module) for each in _attributes(type(module), "forward")]
    while waiting:
        reference, owner = waiting.pop()
        if _has_drop_in(value := reference.value):
            found.append(reference)
        elif isinstance(value, functools.partial):
            rebind = functools.partial(_rebind_partial, value)
            waiting.append((Reference(value.func, rebind), owner))
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            waiting.append((Reference(value.__func__), getattr(value, "__self__", owner)))
        elif isinstance(value, property):
            waiting.append((Reference(value.fget), owner))
        elif isinstance(value, types.FunctionType) and (value, id(owner)) not in seen:
            seen.add((value, id(owner)))
            waiting += [(Reference(value.__wrapped__), owner)] if hasattr(value, "__wrapped__") else []
            waiting += _named_by(value, owner) if _is_open(value.__globals__.get("__name__")) else []
    return found


def _named_by(function: types.FunctionType, owner: Any) -> list[tuple[Reference, Any]]:
    """Returns what the function's names could stand for, each with the object that is `self` for it."""
    names, scope = set(_names(function.__code__)), function.__globals__
    roots = [Reference(scope[x], functools.partial(scope.__setitem__, x)) for x in names if x in scope]
    roots += [Reference(sys.modules[x]) for x in names if x in sys.modules]  # It may import them as it runs.
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            roots.append(Reference(cell.cell_contents, functools.partial(setattr, cell, "cell_contents")))
    found, opened = [(root, owner) for root in (Reference(owner), *roots)], set[int]()
    for reference, _ in found:  # The list grows as it is read.
        holder = reference.value
        if id(holder) in opened or (holder is not owner and not _is_namespace(holder)):
            continue
        opened.add(id(holder))
        is_object = not isinstance(holder, types.ModuleType | type | types.SimpleNamespace)
        own = names | ({"__call__"} if is_object and holder is not owner else set())
        found += [(x, holder if is_object else owner) for name in own for x in _attributes(holder, name)]
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _attributes(holder: Any, name: str) -> Iterator[Reference]:
    """Runs no code. It yields what every base class has under the name, since `super()` may reach it."""
    places = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
    for place in places:
        if name in (known := getattr(place, "__dict__", {})):
            value = known[name]
            if isinstance(value, staticmethod):
                yield Reference(value.__func__, functools.partial(_rebind_static, place, name))
            elif isinstance(place, type):
                yield Reference(value, functools.partial(setattr, place, name))
            else:
                yield Reference(value, functools.partial(known.__setitem__, name))


def _is_namespace(value: Any) -> bool:
    if isinstance(value, types.ModuleType | types.SimpleNamespace):
        return True
    if isinstance(value, nn.Module | torch.Tensor) or inspect.isroutine(value):
        return False
    return _is_open((value if isinstance(value, type) else type(value)).__module__)


def _is_open(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in _CLOSED


def _rebind_partial(partial: Any, function: Any) -> None:
    partial.__setstate__((function, partial.args, partial.keywords, vars(partial)))


def _rebind_static(cls: type, name: str, function: Any) -> None:
    setattr(cls, name, staticmethod(function))
