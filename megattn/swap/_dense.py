"""Dense masks and biases. The usual masks turn out to be documents and padding, which need no S x S operand."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megattn import masks
from megattn.swap import _documents
from megattn.swap._request import Request

_MASKED = -1e4  # the mildest value that models add to hide a key; its exponential is 0 in every float type
_readings = WeakIdKeyDictionary()  # so that a mask is read once, not once a layer


class _Reading(NamedTuple):
    mask: masks.Mask | None = None
    ids: _documents.Ids | None = None
    visible: Tensor | None = None
    is_bias: bool = False


def with_dense_mask(request: Request, dense: Any, true_hides: bool = False) -> Request:
    """Narrows the request by a boolean or additive mask that broadcasts to [B, H, Sq, Sk]."""
    check_shape("attention_mask", dense, request)
    if dense.dtype != torch.bool and not dense.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be boolean or additive floats, got {dense.dtype}")
    reading = _reading(dense, true_hides, request.q.shape[2], request.k.shape[2])
    if reading.is_bias:
        return replace(request, bias=dense if request.bias is None else request.bias + dense)
    mask = (
        reading.mask if request.mask is None else request.mask if reading.mask is None else request.mask & reading.mask
    )
    return replace(request, mask=mask, ids=_documents.both(request.ids, reading.ids), visible=reading.visible)


def check_shape(name: str, dense: Any, request: Request) -> None:
    whole = (*request.q.shape[:3], request.k.shape[2])
    shape = tuple(dense.shape) if isinstance(dense, Tensor) else ()
    if len(shape) != 4 or any(size not in (1, full) for size, full in zip(shape, whole, strict=True)):
        raise ValueError(f"{name} must be a 4-D tensor that broadcasts to {whole}, got {shape or type(dense).__name__}")


def as_mods(request: Request) -> tuple[masks.Mask | None, Any]:
    """The request's mask and score_mod, with its dense tensors in them."""
    if request.bias is not None or request.visible is not None:
        raise ValueError("an irregular dense attention_mask or a position bias cannot be honoured")
    return request.mask, request.score_mod


@torch.compiler.disable
def _reading(dense: Tensor, true_hides: bool, q_len: int, k_len: int) -> _Reading:
    if dense.is_inference():  # it has no version, so a change in place would go unnoticed
        return _read(dense, true_hides, q_len, k_len)
    key = dense._version, true_hides, q_len, k_len
    if dense not in _readings or _readings[dense][0] != key:
        _readings[dense] = key, _read(dense, true_hides, q_len, k_len)
    reading: _Reading = _readings[dense][1]
    return reading


def _read(dense: Tensor, true_hides: bool, q_len: int, k_len: int) -> _Reading:
    if dense.is_floating_point() and (dense.requires_grad or not ((dense == 0) | (dense <= _MASKED)).all()):
        return _Reading(is_bias=True)
    visible = dense == 0 if true_hides or dense.is_floating_point() else dense.clone()
    if (visible == visible[:, :1]).all():
        rows = visible[:, 0].expand(-1, -1, k_len)
        q_ids, k_ids = _guess_ids(rows)
        together = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] >= 0)
        ids = _documents.unless_uniform((q_ids.expand(-1, q_len), k_ids))
        if (together == rows).all():
            return _Reading(None, ids)
        if rows.shape[1] == q_len and (together.tril(k_len - q_len) == rows).all():
            return _Reading(masks.causal(), ids)
    return _Reading(visible=visible)


def _guess_ids(rows: Tensor) -> _documents.Ids:
    """If `rows` [B, Sq, Sk] holds documents, the first key that a query sees names its document."""
    q_ids = torch.where(rows.any(2), rows.to(torch.uint8).argmax(2).to(torch.int32), -1)
    return q_ids, torch.where(rows, q_ids[:, :, None], -1).amax(1)
