"""Defines the stand-ins that a mod receives as arguments. Each acts like a 0-d tensor, as under torch.vmap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from megattn.formulas.graph import Kind, Node
from megattn.formulas.tracing.record import Record, refusal

_KINDS: tuple[Kind, ...] = ("bool", "int", "float")
_PYTHON: dict[Kind, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}
OPERATIONS: dict[str, Callable[..., Any]] = {}  # keyed by torch's function names; the `operations` module fills it


def kind_of(x: Any) -> Kind:
    """Returns whether a Value, a tensor, a dtype or a Python number is of kind "bool", "int" or "float"."""
    if isinstance(x, Value):
        return x.node.kind
    if isinstance(dtype := x.dtype if isinstance(x, Tensor) else x, torch.dtype) and not dtype.is_complex:
        return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"
    if isinstance(x, PartlyIndexed):
        x.refuse()
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return "int" if isinstance(x, torch.SymInt) else "float"
    if not isinstance(x, Real | np.bool_):
        raise refusal(f"a mod computes with real numbers and tensors, got {x!r}")
    return "bool" if isinstance(x, bool | np.bool_) else "int" if isinstance(x, Integral) else "float"


def widest(*arguments: Any, least: Kind = "bool") -> Kind:
    return max([least, *map(kind_of, arguments)], key=_KINDS.index)


class Value:
    """A traced scalar. Each operation on a Value adds a node to its record, and returns a new Value."""

    __array_ufunc__ = None  # this makes a numpy number on the left defer to our reflected operators
    shape, ndim = torch.Size(), 0

    def __init__(self, record: Record, index: int) -> None:
        self.record, self.index, self.node = record, index, record.nodes[index]

    @property
    def device(self) -> torch.device:
        return self.record.device

    @property
    def dtype(self) -> torch.dtype:
        return {"bool": torch.bool, "int": torch.int32, "float": self.record.dtype}[self.node.kind]

    @property
    def is_constant(self) -> bool:
        return self.node.op == "constant"

    def emit(self, op: str, kind: Kind, *args: Value) -> Value:
        return Value(self.record, self.record.note(Node(op, kind, tuple(arg.index for arg in args))))

    def lift(self, x: Any, kind: Kind | None = None) -> Value:
        """Converts a Value, a number or a one-element tensor to a Value of this trace, cast to `kind` if given."""
        own, record = kind_of(x), self.record
        kind = kind or own
        if isinstance(x, torch.SymInt | torch.SymFloat):  # It follows from a dynamic length, so it is no constant.
            x = torch.full((), cast(Any, x), dtype=torch.int64 if own == "int" else record.dtype, device=record.device)
        if isinstance(x, Tensor):
            if x.numel() != 1:
                raise refusal(f"a captured tensor of shape {tuple(x.shape)} must be indexed down to one number")
            x = Value(record, record.note_foreign(x.reshape(()) if x.ndim else x, own, ()))
        if not isinstance(x, Value) or x.is_constant:
            number = _PYTHON[kind](x.node.value if isinstance(x, Value) else x)
            return Value(record, record.note(Node("constant", kind, (), number)))
        if x.record is not record:
            raise refusal("this value is left over from an earlier call: a mod must not keep its arguments")
        if kind == own:
            return x
        return x.emit("ne", kind, x, x.lift(0, own)) if kind == "bool" else x.emit("cast", kind, x)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            return PartlyIndexed(args[0], ())[args[1]]
        return _call(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"a mod's argument has no attribute {name!r}")
        return lambda *args, **kwargs: _call(method, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise refusal(
            "Python cannot branch on a traced value, as `if`, `and`, `or`, `min` and `a < b < c` do: "
            "use torch.where(condition, a, b), &, | and torch.minimum"
        )

    def __index__(self) -> NoReturn:
        raise refusal("a traced value is no Python number: use torch's functions on it, and index tensors, not lists")

    __float__ = __int__ = item = __index__


def _add_operator(name: str, reflected: bool) -> None:
    def method(*args: Any) -> Any:
        return OPERATIONS[name](*(args[::-1] if reflected else args))

    setattr(Value, f"__{'r' * reflected}{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _add_operator(_name, reflected=False)
    _add_operator(_name, reflected=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    _add_operator(_name, reflected=False)


class PartlyIndexed:
    """A captured tensor of which only some dimensions are indexed so far. Indexing the rest gives a Value."""

    def __init__(self, table: Tensor, indices: tuple[Value | None, ...]) -> None:
        self.table, self.indices = table, indices + (None,) * (table.ndim - len(indices))

    def __getitem__(self, key: Any) -> Value | PartlyIndexed:
        key = list(key) if isinstance(key, tuple) else [key]
        free = [dim for dim, index in enumerate(self.indices) if index is None]
        for place in [place for place, index in enumerate(key) if index is ...][:1]:
            key[place : place + 1] = [slice(None)] * (len(free) - len(key) + 1)
        if len(key) > len(free):
            raise refusal(f"too many indices for a captured tensor of shape {tuple(self.table.shape)}")
        anchor = next(x for x in (*self.indices, *key) if isinstance(x, Value))
        table, indices = self.table, list(self.indices)
        for dim, index in zip(free, key, strict=False):
            if isinstance(index, slice):
                table = table if index == slice(None) else table[(slice(None),) * dim + (index,)]
            elif kind_of(index) != "int":
                raise refusal(f"an index must be an integer, got a {kind_of(index)}: convert it with .long()")
            else:
                indices[dim] = anchor.lift(index)
        known = [index for index in indices if index is not None]
        if len(known) < len(indices):
            return PartlyIndexed(table, tuple(indices))
        return _foreign("indexing", table, kind_of(table), anchor, known)

    def __iter__(self) -> Iterator[Value | PartlyIndexed]:
        size = next(size for size, index in zip(self.table.shape, self.indices, strict=True) if index is None)
        return (self[place] for place in range(size))

    def refuse(self, *_: Any, name: str = "this operation") -> NoReturn:
        raise refusal(
            f"{name} works on a whole row of a captured tensor of shape {tuple(self.table.shape)}, "
            "but a mod computes with single numbers: give an index for each dimension"
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> NoReturn:
        rows = (x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, PartlyIndexed))
        next(rows).refuse(name=function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse(name=name)

    __add__ = __sub__ = __mul__ = __matmul__ = __radd__ = __rsub__ = __rmul__ = __lt__ = __gt__ = __bool__ = refuse
    __eq__ = __ne__ = refuse


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    name = name[2:-2] if name.startswith("__") else name.removeprefix("special_")
    is_torchs_own = not str(getattr(function, "__module__", "")).startswith("torch._ops")
    if is_torchs_own and name in OPERATIONS:
        try:
            return OPERATIONS[name](*args, **kwargs)
        except TypeError as error:
            raise refusal(f"{name} cannot be lowered with these arguments ({error})") from None
    return _leave_to_torch(function, name if is_torchs_own else str(function), args, kwargs)


def _leave_to_torch(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    """Records a torch function that formulas lack as a "foreign" node, which torch computes before the kernel runs.

    Any function qualifies, as long as computing it needs no array over all pairs of query and key.
    """
    leaves, tree = torch.utils._pytree.tree_flatten((args, kwargs))
    values = [x for x in leaves if isinstance(x, Value)]
    for row in (x for x in leaves if isinstance(x, PartlyIndexed)):
        row.refuse(name=name)

    def on_one_element(*given: Tensor) -> Any:
        remaining, device = iter(given), given[0].device
        filled = [
            next(remaining) if isinstance(x, Value) else x.to(device) if torch.is_tensor(x) else x for x in leaves
        ]
        positional, named = torch.utils._pytree.tree_unflatten(filled, tree)
        return function(*positional, **named)

    compute = functools.wraps(on_one_element)(torch.vmap(on_one_element))
    try:
        sample = compute(*(torch.ones(1, dtype=x.dtype, device="meta") for x in values))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise refusal(f"{name} cannot be lowered: {str(error).splitlines()[0]}") from None
    if name.endswith("_") or not isinstance(sample, Tensor) or sample.numel() != 1:
        raise refusal(f"{name} cannot be lowered: a mod makes new single numbers from single numbers")
    compute.requires_grad = any(getattr(x, "requires_grad", False) for x in leaves)  # type: ignore[attr-defined]
    result = _foreign(name, compute, kind_of(sample), values[0], values)
    facts = result.record.facts[result.index]
    if facts.joint and facts.drift != 0:
        raise refusal(f"{name} cannot be lowered for a value that depends on query and key, other than their distance")
    return result


def _foreign(name: str, source: Any, kind: Kind, anchor: Value, args: list[Value]) -> Value:
    record = anchor.record
    if any("score" in record.facts[arg.index].inputs for arg in args):
        raise refusal(f"{name} cannot be lowered for a value that depends on the score")
    return Value(record, record.note_foreign(source, kind, tuple(arg.index for arg in args)))
