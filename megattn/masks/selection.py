"""Masks whose blocks of keys are chosen at run time, and the functions that take a mask apart around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from einops import repeat

from megattn.formulas.graph import Array
from megattn.masks.base import Both, Either, Mask, whole_number
from megattn.masks.heads import PerHead
from megattn.masks.pairs import Pairs


@dataclass(frozen=True, repr=False, eq=False)
class Selected(Mask):
    """A selection as the caller gave it. Each call makes an operand of its array, and puts a `Chosen` in its place."""

    indices: Any
    block_size: int
    query_block: int = 1
    are_starts: bool = False  # The entries are int32, and are each block's first key. A layer's selector gives these.

    def allows(self, pairs: Pairs) -> NoReturn:
        raise TypeError(f"{self} cannot be evaluated inside another mask's code: combine them with &, | and ~")

    def _has_selection(self) -> bool:
        return True

    def _all_on_host(self, whole: Mask, row: int, head: int, q_len: int, k_len: int) -> tuple[Mask, np.ndarray]:
        return _selections_on_host(whole, row, head, q_len, k_len)

    def check_shape(self, batch: int, kv_heads: int, q_len: int) -> None:
        rows, groups, count, _ = shape = tuple(self.indices.shape)
        wanted = (q_len + self.query_block - 1) // self.query_block
        if (rows != 1 and rows != batch) or (groups != 1 and groups != kv_heads) or count != wanted:
            raise ValueError(
                f"selected's indices must have the shape ({batch} or 1, {kv_heads} or 1, {wanted}, K) for {batch} "
                f"rows, {kv_heads} KV heads and {q_len} queries in blocks of {self.query_block}, got {shape}"
            )

    def starts(self, indices: Array, q_len: int, k_len: int) -> Array:
        """Returns each query's first keys, and -1 for an entry that selects nothing.

        `indices` are this mask's own, as signed integers of at least 32 bits. They may belong to numpy, torch or JAX.
        """
        if not self.are_starts:
            exists = (indices >= 0) & (indices < (k_len + self.block_size - 1) // self.block_size)
            indices = (indices * exists * self.block_size + 1) * exists - 1
        if self.query_block == 1:
            return indices
        copies = q_len if indices.shape[2] == 1 else self.query_block
        return repeat(indices, "b g n k -> b g (n copies) k", copies=copies)[:, :, :q_len]

    def __repr__(self) -> str:
        return f"selected(<{self.indices.shape[3]} indices>, {self.block_size})"


@dataclass(frozen=True, repr=False)
class Chosen(Mask):
    """A selection inside a call. Its entries are some columns of `Operands.selection`."""

    first_column: int
    count: int
    block_size: int
    query_block: int  # This many consecutive queries have equal entries.
    is_aligned: bool  # whether every block starts at a multiple of its size
    by_group: bool

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.count)

    def allows(self, pairs: Pairs) -> Array:
        return pairs.selected(self)

    def _has_selection(self) -> bool:
        return True

    def _varies_by_head(self) -> bool:
        return self.by_group

    def __repr__(self) -> str:
        return f"selected(<{self.count} indices>, {self.block_size})"


def as_chosen(part: Selected, before: Sequence[Selected]) -> Chosen:
    """Returns what stands for a selection whose columns follow those of the ones before it."""
    first, (_, groups, _, count) = sum([int(each.indices.shape[3]) for each in before]), part.indices.shape
    return Chosen(first, int(count), part.block_size, part.query_block, not part.are_starts, int(groups) > 1)


def selected(indices: Any, block_size: int, query_block: int = 1) -> Mask:
    """Each query sees the blocks of keys that its row of `indices` lists, in any order, and a repeated one once.

    Args:
        indices: Integers [B or 1, G or 1, ceil(Sq / query_block), K] on q's device, where G counts the KV heads. Block
            i holds the keys from `i * block_size` on. A negative index selects nothing, and neither does one past the
            last block. The values are read at each call, so new ones need no new program.
        block_size: The keys in a block.
        query_block: The consecutive queries that share a row of `indices`. They count from the call's first query.
    """
    kind = str(getattr(indices, "dtype", type(indices).__name__)).removeprefix("torch.")
    if not hasattr(indices, "shape") or not kind.startswith(("int", "uint")) or kind == "uint64":
        raise TypeError(f"selected's indices must be a tensor of integers that fit int64, got {kind}")
    if len(indices.shape) != 4 or indices.shape[3] == 0:
        raise ValueError(
            "selected's indices must have the shape [batch or 1, KV heads or 1, query blocks, at least 1 index], "
            f"got {tuple(indices.shape)}"
        )
    return Selected(indices, whole_number("block_size", block_size, 1), whole_number("query_block", query_block, 1))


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


def _selections_on_host(mask: Mask, row: int, head: int, q_len: int, k_len: int) -> tuple[Mask, np.ndarray]:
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
