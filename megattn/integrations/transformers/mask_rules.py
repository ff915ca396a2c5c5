"""Works out what a transformers mask function does by calling it on symbols. This also works under torch.compile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from megattn import masks
from megattn.masks.bands import band


@dataclass
class Rules:
    """The conditions found in a mask function. A query sees a key only if every condition allows it."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [B, S]
    chunk_size: int | None = None
    chunk_start: Tensor | None = None  # [B]: where each row's first chunk begins
    positions: Tensor | None = None  # [B, S]: in a packed batch, the mask uses these in place of the token indices
    blocks: Tensor | None = None  # [B, S]: tokens with one number from 0 up, as of an image, see each other both ways

    @property
    def banded(self) -> bool:
        return self.left is not None or self.right is not None

    def mask(self) -> masks.Mask | None:
        return band(self.left, self.right)


def _records(operation: str) -> Any:
    return lambda self, *others: _Symbol(operation, self, *others)


class _Symbol:
    """A symbolic index, or an operation on such indices. Only the operations that transformers' own masks use exist."""

    device = None

    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.operands = operation, operands

    __le__, __gt__, __ge__, __eq__ = _records("<="), _records(">"), _records(">="), _records("==")
    __and__, __sub__, __floordiv__, __abs__ = _records("&"), _records("-"), _records("//"), _records("abs")
    __or__ = _records("|")

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def new_ones(self, *args: Any, **kwargs: Any) -> _Symbol:
        return _Symbol("true")

    def new_zeros(self, *args: Any, **kwargs: Any) -> _Symbol:
        return _Symbol("false")

    def to(self, device: None) -> _Symbol:
        return self if device is None else _Symbol("cast", self)


class _RecordLookups(TorchFunctionMode):
    """Records each indexing of a tensor by a symbol.

    This has to be a mode, because torch.compile does not consult the `__torch_function__` of an index.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, _Symbol) for index in indices):
                return _Symbol("lookup", args[0], *indices)
        return function(*args, **(kwargs or {}))


def read_rules(mask_function: Callable[..., Any], overridden: bool = False) -> Rules | None:
    """Returns the rules that a mask function applies, or None if any part of the function is not recognised.

    Rules do not say how `blocks` and a window combine. So those count as recognised only if the window is `overridden`.
    """
    try:
        with _RecordLookups():
            result = mask_function(_Symbol("b"), _Symbol("h"), _Symbol("q"), _Symbol("k"))
    except Exception:  # a model's or a user's own function can fail in any way when it is given symbols
        return None
    rules = Rules()
    if not isinstance(result, _Symbol) or not _add(rules, result) or (rules.blocks is not None and not overridden):
        return None
    return rules if rules.positions is None or rules.documents is not None else None


def _add(rules: Rules, term: Any) -> bool:
    """Adds a symbolic condition to `rules`, and returns whether the condition was recognised."""
    if isinstance(term, _Symbol) and term.operation == "&":
        return _add(rules, term.operands[0]) and _add(rules, term.operands[1])
    values: list[Any] = []
    if isinstance(term, _Symbol) and term.operation == "|":
        if _as_text(term.operands[0], []) == "false":
            return _add(rules, term.operands[1])
        text = _as_text(term.operands[1], values)
        if (
            text != "&(==(lookup(T,b,q),lookup(T,b,k)),>=(lookup(T,b,q),N))"
            or values[3] != 0
            or rules.blocks is not None
        ):
            return False
        rules.blocks = values[0]
        return values[0] is values[1] is values[2] and _add(rules, term.operands[0])
    text = _as_text(term, values)
    if text == "==(lookup(T,b,q),lookup(T,b,k))" and values[0] is values[1] and rules.documents is None:
        rules.documents = values[0]
        return True
    values = []
    text = _as_text(term, values, rules)
    if text == "<=(k,q)":
        rules.right = 0
    elif text == ">(k,-(q,N))" and values[0] > 0:
        rules.left = _least(rules.left, values[0] - 1)
    elif text == "<=(abs(-(q,k)),N)" and values[0] >= 0:
        rules.left, rules.right = _least(rules.left, values[0]), _least(rules.right, values[0])
    elif text == "==(//(-(k,lookup(T,b)),N),//(-(q,lookup(T,b)),N))" and rules.chunk_size is None:
        rules.chunk_start, rules.chunk_size = values[:2]
        return values[0] is values[2] and values[1] == values[3]
    else:
        return text == "true" or (text == ">=(q,N)" and values[0] == 0)
    return True


def _as_text(term: Any, values: list[Any], rules: Rules | None = None) -> str:
    """Serializes a symbolic term, with T for each tensor and N for each integer. Their values are appended to `values`.

    If `rules` is given, a lookup of an index in the packed positions is noted in `rules`, and serialized as the bare
    index.
    """
    if not isinstance(term, _Symbol):
        values.append(term)
        return "T" if isinstance(term, Tensor) else "N" if isinstance(term, int) else "?"
    if rules is not None and _as_text(term, []) in ("lookup(T,b,q)", "lookup(T,b,k)"):
        if rules.positions is not None and rules.positions is not term.operands[0]:
            return "?"
        rules.positions = term.operands[0]
        return str(term.operands[2].operation)
    operands = [_as_text(operand, values, rules) for operand in term.operands]
    return term.operation + "(" + ",".join(operands) + ")" if operands else term.operation


def _least(old: int | None, new: int) -> int:
    return new if old is None else min(old, new)
