"""Puts queries and keys at positions that the caller gives, as `q_offset` and a cache do.

The mask and the score_mod become mods that read those positions. Every back end already takes mods, and skips tiles by
the values that they captured. So a new position needs no new program, and nothing is read to the host.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megattn.formulas.tracing.binding import BuiltInMod, as_function, fitted
from megattn.masks import Mask, from_mod
from megattn.masks.base import MAX_LENGTH
from megattn.masks.queries import as_mod, check_fits
from megattn.masks.selection_parts import around_selections

Place = Callable[[Any, Any], Any]  # takes a batch row and an index, and returns the position


def placed(
    mask: Mask | None, score_mod: Any, q: Tensor, of_query: Place, of_key: Place, length: int
) -> tuple[Mask | None, Any]:
    """Returns the mask and the score_mod, changed to see positions in a sequence of `length` where they saw indices."""

    def moved(function: Callable[..., Any]) -> Callable[..., Any]:
        def mod(*arguments: Any) -> Any:
            *score, b, h, q_idx, kv_idx = arguments
            return function(*score, b, h, of_query(b, q_idx), of_key(b, kv_idx))

        return mod

    if mask is not None:
        check_fits(mask, q.shape[1], length, length, q.shape[0])
        asarray = functools.partial(torch.as_tensor, device=q.device)
        # A selection has a row for each query of the call, wherever that query lies.
        mask = around_selections(mask, lambda part: from_mod(moved(as_mod(part, asarray))), lambda part: part)
    if isinstance(score_mod, BuiltInMod):
        score_mod = fitted(score_mod, (*q.shape[:2], length, length))
    return mask, moved(as_function(score_mod)) if callable(score_mod) else score_mod


def with_offset(mask: Mask | None, score_mod: Any, q: Tensor, k: Tensor, q_offset: Any) -> tuple[Mask | None, Any]:
    """Returns the mask and the score_mod for queries whose first one is at `q_offset` among the keys."""
    if isinstance(q_offset, Tensor):
        _check_tensor(q_offset, q)
        offsets = q_offset.reshape(-1).expand(q.shape[0])
        return placed(mask, score_mod, q, lambda b, index: index + offsets[b], at_index, k.shape[2])
    if isinstance(q_offset, bool) or not hasattr(q_offset, "__index__"):
        raise TypeError(f"q_offset must be an integer, or a tensor of integers, got {q_offset!r}")
    offset = q_offset if isinstance(q_offset, int) else operator.index(q_offset)
    if not -MAX_LENGTH <= offset <= MAX_LENGTH:
        raise ValueError(f"q_offset must be from {-MAX_LENGTH} to {MAX_LENGTH}, got {offset}")
    return placed(mask, score_mod, q, lambda _, index: index + offset, at_index, k.shape[2])


def at_index(_: Any, index: Any) -> Any:
    return index


def _check_tensor(q_offset: Tensor, q: Tensor) -> None:
    if q_offset.is_floating_point() or q_offset.is_complex() or q_offset.dtype == torch.bool:
        raise TypeError(f"q_offset must be an integer, or a tensor of integers, got {q_offset.dtype}")
    if q_offset.dim() > 1 or q_offset.numel() not in (1, q.shape[0]):
        raise ValueError(f"q_offset must have the shape (), (1,) or {(q.shape[0],)}, got {tuple(q_offset.shape)}")
    if q_offset.device != q.device:
        raise ValueError(f"q_offset is on {q_offset.device} but q is on {q.device}: move them to one device")
