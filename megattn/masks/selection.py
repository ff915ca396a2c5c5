"""Masks whose blocks of keys are chosen at run time, by an array of indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from einops import repeat

from megattn.formulas.graph import Array
from megattn.masks.base import Mask, whole_number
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
