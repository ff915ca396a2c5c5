"""Checks a dataclass's values against its annotations, so that each setting states its type and range once."""

from __future__ import annotations

import functools
import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints


@dataclass(frozen=True)
class Rule:
    """A condition that `Annotated` attaches to a type, with the text that describes valid values in an error."""

    holds: Callable[[Any], bool]
    text: str


Count = Annotated[int, Rule(lambda x: x >= 1, "an integer of at least 1")]
Natural = Annotated[int, Rule(lambda x: x >= 0, "an integer of at least 0")]
Positive = Annotated[float, Rule(lambda x: x > 0, "a positive, finite number")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "a finite number of at least 0")]
Rate = Annotated[float, Rule(lambda x: 0 <= x < 1, "a number of at least 0 and below 1")]
Share = Annotated[float, Rule(lambda x: 0 <= x <= 1, "a number from 0 to 1")]
Name = Annotated[str, Rule(lambda x: bool(x.strip()), "a non-empty string (quote it if it looks like a number)")]

_PLAIN = {
    NoneType: "None (null in YAML)",
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a string (quote it if it looks like a number)",
    dict: "a mapping",
    Callable: "a function",
}


class _Mismatch(Exception):
    pass


@functools.cache
def hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


class Checked:
    """A base for frozen dataclasses that checks each field against its annotation.

    Numbers are converted to plain Python numbers, and lists to tuples.
    """

    def __post_init__(self) -> None:
        for name, hint in hints(self.__class__).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, checked(name, getattr(self, name), hint))


def checked(name: str, value: Any, hint: Any) -> Any:
    """Returns the value in its plain form, or raises an error that says what the annotation asks for."""
    try:
        return _convert(value, hint)
    except _Mismatch:
        raise ValueError(f"{name} must be {_describe(hint)}, got {reprlib.repr(value)}") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if args[1].holds(value := _convert(value, args[0])):
            return value
    elif origin in (Union, UnionType):
        for option in args:
            try:
                return _convert(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        if value in args:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple) and (args[-1] is ... or len(value) == len(args)):
            return tuple(_convert(item, args[0]) for item in value)
    elif hint in (int, float):
        kind, limit = (Integral, 2**63) if hint is int else (Real, math.inf)
        if issubclass(type(value), kind) and type(value) is not bool and abs(value) < limit:
            return hint(value)
    elif isinstance(value, origin or hint):
        return value
    raise _Mismatch


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return str(args[1].text)
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe, args))
    if origin is Literal:
        return f"one of {', '.join(args)}"
    if origin is tuple:
        return f"a {'list' if args[-1] is ... else 'pair'} in which each is {_describe(args[0])}"
    return _PLAIN.get(origin or hint) or f"a {hint.__name__}"
