"""Converts a model's dense masks and biases into the arguments of `attention`.

Most dense masks turn out to describe only documents and padding, which need no S x S operand.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megattn import masks
from megattn.swap import _documents
from megattn.swap._request import Request

_HIDDEN = -9e3  # models hide a key by adding -10,000 or less, which bfloat16 rounds to -9,984
_readings = WeakIdKeyDictionary()  # caches each mask's reading, so that the layers do not all analyse it again


class _Reading(NamedTuple):
    """What a dense mask amounts to: `mask` and `ids` if they can express it, or else the dense `visible`."""

    mask: masks.Mask | None = None
    ids: _documents.Ids | None = None
    visible: Tensor | None = None
    is_bias: bool = False


class _Question(NamedTuple):
    """Everything besides the tensor itself that determines how a dense mask is read."""

    true_hides: bool
    q_len: int
    k_len: int
    diagonal: int  # the last key that a causal mask shows to the first query


def with_dense_mask(request: Request, dense: Any, true_hides: bool = False) -> Request:
    """Returns the request, restricted by a boolean or additive mask that broadcasts to [B, H, Sq, Sk]."""
    check_shape("attention_mask", dense, request)
    if dense.dtype != torch.bool and not dense.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be boolean or additive floats, got {dense.dtype}")
    q_len, k_len = request.q.shape[2], request.k.shape[2]
    diagonal = k_len - q_len if request.cross else min(int(request.first_query), k_len - q_len)
    reading = _reading(dense, _Question(true_hides, q_len, k_len, diagonal))
    if reading.is_bias:
        bias = dense.masked_fill(dense <= _HIDDEN, 0)
        request = replace(request, bias=bias if request.bias is None else request.bias + bias)
    ids = _documents.both(request.ids, reading.ids)
    return replace(request, mask=_both(request.mask, reading.mask), ids=ids, visible=reading.visible)


def visible_in(dense: Tensor) -> Tensor:
    """Returns what an additive mask leaves visible, or a boolean one in which True means visible."""
    return ~(dense <= _HIDDEN) if dense.is_floating_point() else dense.bool()


def check_shape(name: str, dense: Any, request: Request) -> None:
    whole = (*request.q.shape[:3], request.k.shape[2])
    shape = tuple(dense.shape) if isinstance(dense, Tensor) else ()
    if len(shape) != 4 or any(size not in (1, full) for size, full in zip(shape, whole, strict=True)):
        raise ValueError(f"{name} must be a 4-D tensor that broadcasts to {whole}, got {shape or type(dense).__name__}")


def as_mods(request: Request) -> tuple[masks.Mask | None, Any]:
    """Returns the request's mask and score_mod, extended to look up the request's dense mask and bias."""
    mask = request.mask if request.visible is None else _both(request.mask, masks.from_mod(_lookup(request.visible)))
    if request.bias is None:
        return mask, request.score_mod
    bias, then = _lookup(request.bias), request.score_mod

    def score_mod(score: Tensor, *indices: Tensor) -> Any:
        biased = score + bias(*indices)
        return biased if then is None else then(biased, *indices)

    return mask, score_mod


def _lookup(dense: Tensor) -> Callable[..., Tensor]:
    """Returns a function of (b, h, q_idx, kv_idx) that indexes `dense`, and broadcasts its dimensions of size 1."""
    full = [dim for dim in range(4) if dense.shape[dim] > 1]
    table = dense.squeeze()
    return lambda *indices: table[tuple(indices[dim] for dim in full)]


def _both(first: masks.Mask | None, second: masks.Mask | None) -> masks.Mask | None:
    return second if first is None else first if second is None else first & second


@torch.compiler.disable
def _reading(dense: Tensor, question: _Question) -> _Reading:
    if dense.is_inference():  # an inference tensor has no version, so the cache would miss a change in place
        return _read(dense, question)
    key = dense._version, dense.requires_grad, question
    if dense not in _readings or _readings[dense][0] != key:
        _readings[dense] = key, _read(dense, question)
    reading: _Reading = _readings[dense][1]
    return reading


def _read(dense: Tensor, question: _Question) -> _Reading:
    if not dense.is_floating_point():
        return _read_visible(dense != question.true_hides, question)
    visible = visible_in(dense)
    is_bias = dense.requires_grad or bool((visible & (dense != 0)).any())
    return _read_visible(visible, question)._replace(is_bias=is_bias)


def _read_visible(visible: Tensor, question: _Question) -> _Reading:
    if (visible == visible[:, :1]).all():
        visible = visible[:, :1]
        rows = visible[:, 0].expand(-1, -1, question.k_len)
        q_ids, k_ids = _guess_ids(rows)
        together = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] >= 0)
        ids = _documents.unless_uniform((q_ids.expand(-1, question.q_len), k_ids))
        if (together == rows).all():
            return _Reading(None, ids)
        if rows.shape[1] == question.q_len and (together.tril(question.diagonal) == rows).all():
            return _Reading(masks.causal(), ids)
    return _Reading(visible=visible)


def _guess_ids(rows: Tensor) -> _documents.Ids:
    """Guesses the segment ids behind a boolean mask `rows` [B, Sq, Sk]. The caller must verify the guess.

    If the mask describes documents, then the first key that a query sees identifies the query's document.
    """
    q_ids = torch.where(rows.any(2), rows.to(torch.uint8).argmax(2).to(torch.int32), -1)
    return q_ids, torch.where(rows, q_ids[:, :, None], -1).amax(1)
