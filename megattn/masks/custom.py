"""Checks on the masks that users write, so that a slip in one gives an error and not a wrong result."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from megattn.masks.pairs import Bounds, Pairs, Rectangles, unknown_bounds

_SAMPLES = 12  # pairs drawn from inside each rectangle, besides its four corners


def check_is_value(mask: Any) -> None:
    """Tile tables and kernels are cached by a mask's fields, so those must say everything and never change."""
    cls: Any = type(mask)
    declared = getattr(cls, "__dataclass_fields__", {})
    fields = [name for name in declared if name in mask.__dict__]  # which leaves out class variables
    if not all(declared[name].compare and name in cls.__match_args__ for name in fields):
        refuse_state(mask)
    for name in fields:
        if not _is_plain(getattr(mask, name)):
            raise TypeError(
                f"{cls.__name__}.{name} is a {type(getattr(mask, name)).__name__}, but a mask's fields must be Python "
                "numbers, strings, None or tuples of them: combine masks with &, | and ~, give a table to "
                "masks.blocks, or read tensors in a function for masks.from_mod"
            )


def refuse_state(mask: Any) -> NoReturn:
    raise TypeError(
        f"the mask {type(mask).__name__} can change, or holds more than its positional fields: "
        "declare it with @dataclass(frozen=True), and keep all its state in ordinary fields"
    )


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


class _Spy:
    """Stands in for a `Pairs`, and notes which of its members a mask reads."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self.names_read = pairs, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return getattr(self._pairs, name)


def reads_head(mask: Any) -> bool:
    """A mask uses only operators, so it reads the same members whatever their values are, and one trial shows them."""
    index = np.zeros(1, np.int32)
    spy: Any = _Spy(Pairs(index, index, index, index, 0))
    _allowed(mask, spy)
    return "head" in spy.names_read


def checked_bounds(mask: Any, area: Rectangles) -> Bounds:
    """Returns the mask's own bounds, after holding them against `allows` at some pairs of each rectangle."""
    if area.head is None:  # The tiles are being narrowed by a call's values. The static tables have these bounds.
        return unknown_bounds(area)
    edges = np.broadcast_arrays(area.first_query, area.last_query, area.first_key, area.last_key)
    some, every = (np.broadcast_to(np.asarray(x, bool), edges[0].shape) for x in mask.bounds(area))
    settled = every | ~some
    first_query, last_query, first_key, last_key = (x[settled] for x in edges)

    random = np.random.default_rng(0)
    corners = [(query, key) for query in (first_query, last_query) for key in (first_key, last_key)]
    for index in range(len(corners) + _SAMPLES):
        query, key = (
            corners[index]
            if index < len(corners)
            else (random.integers(first_query, last_query + 1), random.integers(first_key, last_key + 1))
        )
        row, head = np.full_like(query, index // len(corners)), np.full_like(query, area.head)
        allowed = np.broadcast_to(_allowed(mask, Pairs(row, head, query, key, area.offset)), query.shape)
        if (wrong := np.flatnonzero(np.where(allowed, ~some[settled], every[settled]))).size:
            at = wrong[0]
            raise ValueError(
                f"{mask!r} {'allows' if allowed[at] else 'hides'} key {key[at]} for query {query[at]}, but its bounds "
                f"say that queries {first_query[at]} to {last_query[at]} see {'none' if allowed[at] else 'all'} of "
                f"the keys {first_key[at]} to {last_key[at]}: correct its `bounds` method, or remove it"
            )
    return Bounds(some, every & some)


def _allowed(mask: Any, pairs: Pairs) -> np.ndarray:
    allowed = mask.allows(pairs)
    if not isinstance(allowed, np.ndarray) or allowed.dtype != bool:
        raise TypeError(
            f"{type(mask).__name__}.allows must compare the indices in `pairs` and return the boolean array, "
            f"got {getattr(allowed, 'dtype', repr(allowed))}"
        )
    return allowed
