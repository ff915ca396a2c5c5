"""Finds the selections in a mask, and takes the mask apart around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from megattn.masks.base import Both, Either, Mask
from megattn.masks.heads import PerHead
from megattn.masks.selection import Chosen, Selected, as_chosen


class Parted(NamedTuple):
    """A mask as `(chosen & within) | beside`, where the two sides share no pair."""

    chosen: Chosen
    within: Mask | None  # None allows every pair.
    beside: Mask | None  # None allows none.


def has_selection(mask: Mask | None) -> bool:
    return mask is not None and mask._has_selection()


def selected_in(mask: Mask) -> list[Selected]:
    """Returns each of the caller's selections once. A dictionary would not serve under torch.compile."""
    found: list[Selected] = []
    for part in mask._walk():
        if isinstance(part, Selected) and not [each for each in found if each is part]:
            found.append(part)
    return found


def chosen_in(mask: Mask | None) -> list[Chosen]:
    """Returns each selection of a call's mask once, in the order of their columns."""
    found = {part.first_column: part for part in (() if mask is None else mask._walk()) if isinstance(part, Chosen)}
    return [found[column] for column in sorted(found)]


def with_chosen(mask: Mask, parts: Sequence[Selected]) -> Mask:
    """Returns the mask with a `Chosen` for each of `parts`, whose columns lie side by side in this order."""

    def chosen(part: Mask) -> Mask:
        (place,) = [place for place, each in enumerate(parts) if each is part]
        return as_chosen(parts[place], parts[:place])

    return around_selections(mask, lambda rest: rest, chosen)


def selections_on_host(mask: Mask, row: int, head: int, q_len: int, k_len: int) -> tuple[Mask, np.ndarray]:
    """Returns the mask of a call, and the first keys of one row and head. Here `head` has to count KV heads."""
    parts, columns = selected_in(mask), []
    for part in parts:
        rows, groups = part.indices.shape[:2]
        if 1 < rows <= row or 1 < groups <= head:
            raise ValueError(
                f"selected's indices have {rows} rows and {groups} KV heads, so there is no row {row} and head {head}"
            )
        part.check_shape(rows, groups, q_len)
        own = np.array(part.indices[min(row, rows - 1), min(head, groups - 1)].tolist(), np.int64)
        columns.append(part.starts(own.reshape(1, 1, *part.indices.shape[2:]), q_len, k_len)[0, 0])
    return with_chosen(mask, parts), np.concatenate(columns, 1)


def around_selections(mask: Mask, on_rest: Callable[[Mask], Mask], on_selection: Callable[[Mask], Mask]) -> Mask:
    """Applies one function to the largest parts that hold no selection, and the other to the selections."""
    if not mask._has_selection():
        return on_rest(mask)
    if isinstance(mask, (Selected, Chosen)):
        return on_selection(mask)
    children = tuple([around_selections(child, on_rest, on_selection) for child in mask._children()])
    return PerHead(children) if isinstance(mask, PerHead) else type(mask)(*children)


def parted(mask: Mask | None) -> Parted | None:
    """Returns the mask's parts if it has one selection, with only & and | above it. Only then can work follow it."""
    found = chosen_in(mask)
    if mask is None or len(found) != 1:
        return None
    if any(part._has_selection() and not isinstance(part, (Both, Either, Chosen)) for part in mask._walk()):
        return None
    inside, outside = (_given(mask, value) for value in (True, False))
    if isinstance(outside, bool):
        return Parted(found[0], None if isinstance(inside, bool) else inside, None)
    return Parted(found[0], ~outside if isinstance(inside, bool) else inside & ~outside, outside)


def _given(mask: Mask, value: bool) -> Mask | bool:
    """Returns what remains of the mask where its selection has this value."""
    if not isinstance(mask, (Both, Either)) or not mask._has_selection():
        return value if isinstance(mask, Chosen) else mask
    sides, decisive = [_given(child, value) for child in mask._children()], isinstance(mask, Either)
    if any(side is decisive for side in sides):
        return decisive
    left = [side for side in sides if isinstance(side, Mask)]
    return type(mask)(*left) if len(left) == 2 else left[0] if left else not decisive
