"""Translates torch's functions into the few operations that a formula has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from megattn.formulas.graph import Kind
from megattn.formulas.tracing.record import refusal
from megattn.formulas.tracing.values import OPERATIONS, Value, kind_of, widest

_LONGEST_PRODUCT = 16  # whole powers up to this are multiplied out


def _lifted(*arguments: Any, least: Kind = "bool") -> list[Value]:
    """Converts all the arguments to Values of their widest kind, which is at least `least`."""
    kind, anchor = widest(*arguments, least=least), next(x for x in arguments if isinstance(x, Value))
    return [anchor.lift(x, kind) for x in arguments]


def _primitive(op: str, least: Kind = "int", on_bools: str = "") -> Callable[..., Value]:
    """Returns a function that emits the operation `op`. On booleans it emits `on_bools` instead, if that is given."""

    def apply(*arguments: Any) -> Value:
        if on_bools and widest(*arguments) == "bool":
            return _bitwise(on_bools, *arguments)
        values = _lifted(*arguments, least=least)
        return values[0].emit(op, kind_of(values[0]), *values)

    return lambda input, other=None: apply(input) if other is None else apply(input, other)


def _bitwise(op: str, *arguments: Any) -> Value:
    """Emits a bitwise operation. Constant booleans are folded away, because a TPU's vector masks cannot hold them."""
    values = sorted(_lifted(*arguments), key=lambda x: x.is_constant)
    first, last, kind = values[0], values[-1], kind_of(values[0])
    if kind == "float":
        raise refusal("&, |, ^ and ~ take integers and booleans, got a float: put each comparison in brackets")
    if kind == "int" or not last.is_constant:
        return first.emit(op, kind, *values)
    if op == "invert":
        return first.lift(not first.node.value)
    if op == "xor":
        return _bitwise("invert", first) if last.node.value else first
    return first if last.node.value == (op == "and_") else last


def _comparison(op: str, on_bools: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    """Returns a function that emits the comparison `op`, or the equivalent logic `on_bools` for two booleans.

    A TPU cannot compare its vector masks. Casting them to integers does not help, because the compiler sees through the
    cast, so booleans that were cast use `on_bools` too.
    """

    def apply(input: Any, other: Any) -> Any:
        a, b = _lifted(input, other)
        inner = [Value(x.record, x.node.args[0]) if x.node.op == "cast" else x for x in (a, b)]
        return on_bools(*inner) if widest(*inner) == "bool" else a.emit(op, "bool", a, b)

    return apply


def _logical(op: str) -> Callable[..., Value]:
    return lambda *arguments: _bitwise(op, *(x.lift(x, "bool") for x in _lifted(*arguments)))


def where(condition: Any, input: Any, other: Any) -> Value:
    kind, anchor = widest(input, other), next(x for x in (condition, input, other) if isinstance(x, Value))
    test, yes, no = anchor.lift(condition, "bool"), anchor.lift(input, kind), anchor.lift(other, kind)
    if test.is_constant:
        return yes if test.node.value else no
    if kind == "bool":
        return _bitwise("or_", _bitwise("and_", test, yes), _bitwise("and_", _bitwise("invert", test), no))
    return test.emit("where", kind, test, yes, no)


def _divide(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    a, b = _lifted(input, other, least="int" if rounding_mode else "float")
    if b.is_constant and not b.node.value:
        raise refusal("this divides by 0")
    if rounding_mode is None:
        return a.emit("truediv", "float", a, b)
    if rounding_mode == "trunc":
        return _sign(a) * _sign(b) * _divide(_abs(a), _abs(b), "floor")
    return a.emit("floordiv", "int", a, b) if kind_of(a) == "int" else _floor(_divide(a, b))


def _power(input: Any, exponent: Any) -> Any:
    base, power = _lifted(input, exponent, least="int")
    if power.is_constant and power.node.value in range(1, _LONGEST_PRODUCT + 1):
        return functools.reduce(_multiply, [base] * int(power.node.value))
    if kind_of(base) == "float":
        return base.emit("pow", "float", base, power)
    if not (base.is_constant and base.node.value == 2):
        raise refusal("pow cannot be lowered for these integers: make the base a float")
    return _shift_left(1, power)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """Clamps `input`. As in torch, a float that lies exactly on a limit keeps its whole gradient."""
    for limit, outside, pick in ((min, _less, _maximum), (max, _greater, _minimum)):
        if limit is not None and not any(isinstance(x, Value) for x in (input, limit)):
            input = torch.clamp(input, **{"min" if pick is _maximum else "max": limit})
        elif limit is not None:
            input = (
                where(outside(input, limit), limit, input) if widest(input, limit) == "float" else pick(input, limit)
            )
    return input


def _to(input: Value, *args: Any, **kwargs: Any) -> Value:
    """Implements `Tensor.to`, which can change only a value's kind.

    Every float in a mod has the scores' dtype, and every value is on the scores' device.
    """
    dtypes = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype | torch.Tensor | Value)]
    return input.lift(input, kind_of(dtypes[0])) if dtypes else input


def _filled(like: Value, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return like.lift(fill_value, kind_of(dtype or like))


def _new_full(like: Value, size: Any, fill_value: Any, **options: Any) -> Value:
    if math.prod([size] if isinstance(size, int) else size) != 1:
        raise refusal(f"a mod computes with single numbers, got the size {size}")
    return _filled(like, fill_value, **options)


def _rounding(on_floats: Callable[[Any], Any]) -> Callable[[Value], Any]:
    return lambda input: on_floats(input) if kind_of(input) == "float" else input


def _round(x: Any) -> Any:
    """Rounds to the nearest whole number, and rounds halves to the even neighbour."""
    up: Any = _floor(x + 0.5)
    return where((up - x == 0.5) & (up % 2 != 0), up - 1, up)


def _sign(x: Any) -> Any:
    return x.lift(x > 0, widest(x, least="int")) - x.lift(x < 0, widest(x, least="int"))


def _decay(x: Any) -> Any:
    """Returns exp(-|x|), written so that its slope at 0 is the one-sided slope that `_sigmoid` and `_softplus` need."""
    return where(x < 0, x, -x).exp()


def _sigmoid(x: Any) -> Any:
    return where(x < 0, _decay(x), 1.0) / (1 + _decay(x))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return where(scaled > threshold, x, (where(scaled < 0, 0.0, scaled) + _decay(scaled).log1p()) / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    gate = (x * 0.5**0.5).erf() if approximate == "none" else ((x + 0.044715 * x**3) * (2 / math.pi) ** 0.5).tanh()
    return 0.5 * x * (1 + gate)


def _activation(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if inplace:
            raise refusal("a mod cannot change a value in place: set inplace=False")
        return function(*args, **kwargs)

    return apply


_add, _subtract, _multiply = _primitive("add", on_bools="or_"), _primitive("sub"), _primitive("mul", on_bools="and_")
_minimum, _maximum = _primitive("minimum", on_bools="and_"), _primitive("maximum", on_bools="or_")
_less, _at_most = _comparison("lt", lambda a, b: ~a & b), _comparison("le", lambda a, b: ~a | b)
_abs, _floor, _shift_left = _primitive("abs"), _primitive("floor", "float"), _primitive("lshift")


def _greater(input: Any, other: Any) -> Value:
    return _less(other, input)


_MEANINGS: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, alpha=1: _add(input, other if alpha == 1 else other * alpha),
    "sub subtract": lambda input, other, alpha=1: _subtract(input, other if alpha == 1 else other * alpha),
    "mul multiply": _multiply,
    "truediv div divide true_divide": _divide,
    "floordiv floor_divide": lambda input, other: _divide(input, other, "floor"),
    "mod remainder": _primitive("mod"),
    "fmod": lambda input, other: input - _divide(input, other, "trunc") * other,
    "pow": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "neg negative": _primitive("neg"),
    "abs absolute": _abs,
    "sign sgn": _sign,
    "minimum": _minimum,
    "maximum": _maximum,
    "min": lambda input, other=None: input if other is None else _minimum(input, other),
    "max": lambda input, other=None: input if other is None else _maximum(input, other),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "lt less": _less,
    "gt greater": _greater,
    "le less_equal": _at_most,
    "ge greater_equal": lambda input, other: _at_most(other, input),
    "eq": _comparison("eq", lambda a, b: ~(a ^ b)),
    "ne not_equal": _comparison("ne", lambda a, b: a ^ b),
    "and bitwise_and": functools.partial(_bitwise, "and_"),
    "or bitwise_or": functools.partial(_bitwise, "or_"),
    "xor bitwise_xor": functools.partial(_bitwise, "xor"),
    "invert bitwise_not": functools.partial(_bitwise, "invert"),
    "logical_and": _logical("and_"),
    "logical_or": _logical("or_"),
    "logical_xor": _logical("xor"),
    "logical_not": _logical("invert"),
    "lshift bitwise_left_shift": _shift_left,
    "rshift bitwise_right_shift": _primitive("rshift"),
    "where": where,
    "masked_fill": lambda input, mask, value: where(mask, mask.lift(value, kind_of(input)), input),
    **{op: _primitive(op, "float") for op in ("exp", "exp2", "log", "log1p", "tanh", "sqrt", "sin", "cos", "erf")},
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "floor": _rounding(_floor),
    "ceil": _rounding(lambda x: _floor(-x).neg()),
    "trunc": _rounding(lambda x: _sign(x) * _floor(abs(x))),
    "round": _rounding(_round),
    "sigmoid expit": _sigmoid,
    "softplus": _softplus,
    "log_sigmoid logsigmoid": lambda x: -_softplus(-x, threshold=math.inf),
    "gelu": _gelu,
    "relu": _activation(lambda x: where(x <= 0, 0, x)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope)),
    "elu": _activation(lambda x, alpha=1.0: where(x > 0, x, alpha * (_decay(x) - 1))),
    "silu": _activation(lambda x: x * _sigmoid(x)),
    "detach": lambda x: x.emit("detach", "float", x) if kind_of(x) == "float" else x,
    "pos positive clone contiguous": lambda x: x,
    "to type type_as": _to,
    "float double half bfloat16": lambda x: x.lift(x, "float"),
    "int long": lambda x: x.lift(x, "int"),
    "bool": lambda x: x.lift(x, "bool"),
    "full_like new_tensor": _filled,
    "zeros_like": functools.partial(_filled, fill_value=0),
    "ones_like": functools.partial(_filled, fill_value=1),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
}
OPERATIONS.update({name: meaning for names, meaning in _MEANINGS.items() for name in names.split()})
