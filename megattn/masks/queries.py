"""What the other rooms ask about a mask. None, which lets every query see every key, is accepted where it can occur."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from megattn.formulas.graph import Formula
from megattn.masks.bands import Causal, Chunked, Window
from megattn.masks.base import Both, Either, Mask, Not, Trace
from megattn.masks.block_layout import Blocks
from megattn.masks.by_document import DocumentBlocks, counts_tokens
from megattn.masks.flex_block_mask import PerRow
from megattn.masks.heads import PerHead
from megattn.masks.mask_mod import Mod, Traced
from megattn.masks.pairs import Bounds, Pairs, Rectangles


def check_fits(mask: Mask, heads: int, q_len: int = 0, k_len: int = 0, batch: int = 0) -> None:
    """Raises if the mask cannot serve a call of these sizes. A size of 0 is not yet known."""
    mask._check(heads, q_len, k_len, batch)


def bounds_of(mask: Mask, area: Rectangles) -> Bounds:
    """Returns `mask.bounds(area)`, with the answers of any class that a user wrote checked first."""
    return mask._checked_bounds(area)


def has_mods(mask: Mask | None) -> bool:
    """Says whether the mask holds a mask_mod that has yet to be traced."""
    return mask is not None and mask._has_mods()


def mods_in(mask: Mask | None) -> list[Callable[..., Any]]:
    """Returns the mask_mods that have yet to be traced, in the order in which `with_traced_mods` asks for them."""
    found = []

    def note(function: Callable[..., Any]) -> tuple[Formula, bool]:
        found.append(function)
        return Formula(()), False

    if mask is not None and mask._has_mods():
        mask._traced(note)
    return found


def with_traced_mods(mask: Mask, trace: Trace) -> Mask:
    """Returns the mask with a formula in place of each mask_mod."""
    return mask._traced(trace)


def with_leaves(mask: Mask, change: Callable[[Mask], Mask]) -> Mask:
    """Returns the mask with `change` applied to each part that &, |, ~ and per_head have combined."""
    if not isinstance(mask, (Both, Either, Not, PerHead)):
        return change(mask)
    children = tuple([with_leaves(child, change) for child in mask._children()])
    return PerHead(children) if isinstance(mask, PerHead) else type(mask)(*children)


def as_mod(mask: Mask, asarray: Callable[[Any], Any]) -> Callable[..., Any]:
    """Returns the mask as a function of a mask_mod's arguments, whose `q_idx` is a position among the keys.

    Two more arguments may give the ranks of the query and the key in their document. `asarray` makes the mask's tables.
    """

    def allows(part: Mask, pairs: Pairs, ranks: Pairs) -> Any:
        if isinstance(part, Mod):
            return part.function(pairs.batch, pairs.head, pairs.query, pairs.key)
        each = [allows(child, pairs, pairs if isinstance(part, PerRow) else ranks) for child in part._children()]
        if isinstance(part, (Both, Either)):
            return part._join(*each)
        if isinstance(part, Not):
            return ~each[0]
        if isinstance(part, (PerHead, PerRow)):
            index = pairs.head if isinstance(part, PerHead) else pairs.batch
            chosen = [(index == place) & own for place, own in enumerate(each)]
            return each[0] if len(each) == 1 else functools.reduce(operator.or_, chosen)
        return part.allows(ranks if counts_tokens(part) else pairs)

    def mod(b: Any, h: Any, q_idx: Any, kv_idx: Any, *ranks: Any) -> Any:
        query, key = ranks or (q_idx, kv_idx)
        return allows(mask, Pairs(b, h, q_idx, kv_idx, 0, asarray), Pairs(b, h, query, key, 0, asarray))

    return mod


def varies_by_head(mask: Mask | None) -> bool:
    return mask is not None and mask._varies_by_head()


def distinct_heads(mask: Mask | None, heads: range) -> range:
    """Returns the heads that need a tile table of their own. One head stands for all if they share the mask."""
    return heads if varies_by_head(mask) else range(1)


def parts(mask: Mask | None) -> list[Mask]:
    """Returns the mask and every mask inside it."""
    return [] if mask is None else list(mask._walk())


def layouts_in(mask: Mask | None) -> list[Blocks]:
    """Returns each block layout in the mask once."""
    return list(dict.fromkeys(part for part in parts(mask) if isinstance(part, Blocks)))


def formulas_in(mask: Mask | None) -> list[Formula]:
    """Returns the formula of each traced mask_mod in the mask."""
    return [part.formula for part in parts(mask) if isinstance(part, Traced)]


def captured_by(mask: Mask | None) -> set[int]:
    """Returns the call's captured inputs that the mask reads. With any, its live tiles depend on their values."""
    ranks = {place for x in layouts_in(mask) if isinstance(x, DocumentBlocks) for place in (x.query, x.key)}
    return ranks | {node.value for formula in formulas_in(mask) for node in formula.nodes if node.op == "captured"}


def is_relative(mask: Mask | None) -> bool:
    """Says whether only the distance between a query and a key matters to the mask."""
    if isinstance(mask, (Both, Either, Not, PerHead)):
        return all(is_relative(child) for child in mask._children())
    return mask is None or isinstance(mask, (Causal, Window))


def reach(mask: Mask | None) -> float:
    """Returns how many keys a query may look back at most."""
    if isinstance(mask, Window):
        return mask.left
    if isinstance(mask, Chunked):
        return mask.size - 1
    if isinstance(mask, (Both, Either, PerHead)):
        reaches = [reach(child) for child in mask._children()]
        return min(reaches) if isinstance(mask, Both) else max(reaches)
    return math.inf


def is_causal(mask: Mask | None) -> bool:
    """Says whether the mask is known to hide every later key."""
    if isinstance(mask, (Both, Either, PerHead)):
        return (any if isinstance(mask, Both) else all)([is_causal(child) for child in mask._children()])
    return isinstance(mask, Causal) or (isinstance(mask, Window) and mask.right == 0)
