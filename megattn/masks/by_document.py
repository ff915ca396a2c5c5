"""Makes the built-in masks that count tokens count them from the start of each document.

A token's rank is the number of earlier tokens with its segment id. The masks read the ranks as captured inputs. Every
back end already takes those, and skips tiles by their values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from megattn.formulas.graph import Array, Captured, Formula, Node
from megattn.masks.bands import Causal, Chunked, Prefix
from megattn.masks.base import MAX_LENGTH, Both, Either, Mask, Not
from megattn.masks.block_layout import Blocks
from megattn.masks.heads import PerHead
from megattn.masks.mask_mod import Traced
from megattn.masks.pairs import Bounds, Pairs, Rectangles, unknown_bounds

_MOST_CELLS = 1 << 22  # of a layout whose summed-area table may become a constant of a device's program
Ranks = Callable[[str], Array]  # gives int32 [B, S] for "keys", "positions" among the keys, or "queries" on their own


@dataclass(frozen=True, repr=False)
class FirstTokens(Traced):
    """`prefix` within documents."""

    def __repr__(self) -> str:
        return f"prefix({self.formula.nodes[1].value}) by document"


@dataclass(frozen=True, repr=False)
class DocumentChunks(Traced):
    size: int

    def __repr__(self) -> str:
        return f"chunked({self.size}) by document"


@dataclass(frozen=True, repr=False)
class DocumentBlocks(Blocks):
    query: int  # These two are the places of the ranks among the captured inputs.
    key: int

    def allows(self, pairs: Pairs) -> Array:
        row = self.row(pairs.captured(self.query), 0)
        return pairs.lookup(self, self.table, row, pairs.captured(self.key), self.block_size)

    def bounds(self, area: Rectangles) -> Bounds:
        queries, keys = area.captured(self.query), area.captured(self.key)
        if queries is None or keys is None or self.table.size > _MOST_CELLS:
            return unknown_bounds(area)
        device = {"device": keys.low.device} if hasattr(keys.low, "is_cpu") else {}
        return self.covered(area.library.module.asarray(self.summed_area, **device), *queries, *keys, 0)

    def __repr__(self) -> str:
        return f"{super().__repr__()} by document"


@dataclass(frozen=True, repr=False)
class Ancestors(Traced):
    """Lets a query see its own segment and that one's ancestors. It reads the three captured inputs from `place` on.

    They number the segments depth first. The first has each query's number, and the others each key's range of numbers.
    """

    place: int

    def __repr__(self) -> str:
        return "ancestors"


def ancestors(place: int) -> Ancestors:
    reads = [Node("captured", "int", (), place + n) for n in range(3)]
    tests = Node("le", "bool", (1, 0)), Node("lt", "bool", (0, 2)), Node("and_", "bool", (3, 4))
    return Ancestors(Formula((*reads, *tests)), False, place)


def counts_tokens(mask: Mask | None) -> bool:
    """Says whether some part of the mask depends on where a document starts. A BlockMask's layouts count in the row."""
    if isinstance(mask, (Both, Either, Not, PerHead)):
        return True in [counts_tokens(child) for child in mask._children()]
    return type(mask) is Prefix or type(mask) is Chunked or type(mask) is Blocks


def by_document(
    mask: Mask, q_ids: Array, k_ids: Array, ranks: Ranks, first_place: int
) -> tuple[Mask, list[tuple[Array, Captured]]]:
    """Returns the mask for a call with segment ids, and the captured inputs that it reads from `first_place` on.

    The arrays may belong to numpy, torch or JAX. Only the low bits of the ids matter here.
    """
    names: list[tuple[str, int]] = []
    captured: list[tuple[Array, Captured]] = []

    def place(side: str, chunk_size: int = 0) -> int:
        if (side, chunk_size) not in names:
            x, ids = ranks(side), k_ids if side == "keys" else q_ids
            if chunk_size:  # With its id, a chunk's number rises along the row, which keeps each tile's range narrow.
                x = (x // chunk_size + (ids % 127 + 1) * MAX_LENGTH) * (ids >= 0)
            names.append((side, chunk_size))
            is_key = side == "keys"
            captured.append((x[:, None, None], Captured("key")) if is_key else (x[:, None, :, None], Captured("query")))
        return first_place + names.index((side, chunk_size))

    def read(side: str, chunk_size: int = 0) -> Node:
        return Node("captured", "int", (), place(side, chunk_size))

    def changed(part: Any) -> Mask:
        if not counts_tokens(part):
            return part  # type: ignore[no-any-return]
        if isinstance(part, Prefix):
            limit = Node("constant", "int", (), part.length)
            return FirstTokens(Formula((read("keys"), limit, Node("lt", "bool", (0, 1)))), False)
        if isinstance(part, Chunked):
            sides = read("positions", part.size), read("keys", part.size)
            return DocumentChunks(Formula((*sides, Node("eq", "bool", (0, 1)))), False, part.size)
        if isinstance(part, Blocks):
            query = place("positions" if part.shape[0] == part.shape[1] else "queries")
            return DocumentBlocks(part.bits, part.shape, part.block_size, query, place("keys"))
        children = tuple([changed(child) for child in part._children()])
        return PerHead(children) if isinstance(part, PerHead) else type(part)(*children)  # type: ignore[no-any-return]

    return changed(mask), captured


def has_gaps(mask: Mask) -> bool:
    """Says whether captured values may part the keys of a tile into several runs. A wrong answer only costs time."""
    if _starts_with_the_document(mask) or isinstance(mask, DocumentChunks):
        return False
    return (
        isinstance(mask, (Either, Not, PerHead, DocumentBlocks)) or _reads(mask) or any(map(has_gaps, mask._children()))
    )


def _reads(mask: Mask) -> bool:
    return isinstance(mask, Traced) and any(node.op == "captured" for node in mask.formula.nodes)


def _starts_with_the_document(mask: Mask) -> bool:
    if isinstance(mask, (Both, Either, PerHead)):
        return all(map(_starts_with_the_document, mask._children()))
    return isinstance(mask, (Causal, Prefix, FirstTokens))


def array_ranks(q_ids: Array, k_ids: Array, xp: Any) -> Ranks:
    """Returns the ranks of numpy or JAX ids [B, words, S]. `core.positions` has those of torch's."""

    def within(ids: Array) -> Array:
        order = xp.lexsort(tuple(ids[:, word] for word in range(ids.shape[1])), axis=-1)
        ordered, index = xp.take_along_axis(ids, order[:, None], 2), xp.arange(ids.shape[2])
        runs = (ordered != xp.roll(ordered, 1, 2)).any(1).cumsum(1)
        starts = xp.stack([xp.searchsorted(row, row) for row in runs])
        return xp.take_along_axis(index - starts, xp.argsort(order, axis=1), 1).astype(xp.int32)

    def ranks(side: str) -> Array:
        if side != "positions":
            return within(k_ids if side == "keys" else q_ids)
        k_len = k_ids.shape[2]
        places = np.arange(k_len - q_ids.shape[2], k_len, dtype=np.int32)
        order = np.argsort(np.r_[2 * np.arange(k_len) + 1, 2 * places], kind="stable")  # each query before its key
        merged = within(xp.concatenate([k_ids, q_ids], 2)[..., order])[:, np.argsort(order)[k_len:]]
        return merged - within(q_ids) + places.clip(max=0)

    return ranks
