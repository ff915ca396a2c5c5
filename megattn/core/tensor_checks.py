"""Checks the tensors that a caller gave, and brings them to the one form that back ends take."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from megattn.core.operands import Operands, check_shapes, split_segment_ids

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32)


def checked_operands(
    q: Tensor, k: Tensor, v: Tensor, segment_ids: Any, sinks: Any, parents: Any = None, **scalars: Any
) -> Operands:
    """`scalars` are any further fields of Operands, each a tensor or None."""
    q, k, v = _checked_inputs(q, k, v)
    q_ids, k_ids = (None, None) if segment_ids is None else _checked_ids(segment_ids, q, k)
    if sinks is not None:
        _check_sinks(sinks, q)
    if parents is not None:
        check_parents(parents, k_ids, q.shape[0])
    for name, x in scalars.items():
        if x is not None:
            _check_device(name, x, q)
    return Operands(q, k, v, q_ids, k_ids, sinks=sinks, parents=parents, **scalars)


def check_token_ids(name: str, ids: object, batch: int, length: int, remark: str = "") -> Tensor:
    """Checks the segment or position ids that a layer or a model was given. One row may serve the whole batch."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, got {getattr(ids, 'dtype', type(ids).__name__)}")
    if ids.dim() != 2 or ids.shape[0] not in (1, batch) or ids.shape[1] != length:
        remark = remark or f" or {(1, length)}"
        raise ValueError(f"{name} must have shape {(batch, length)}{remark}, got {tuple(ids.shape)}")
    return ids


def check_parents(parents: object, segment_ids: Any, batch: int) -> Tensor:
    """Checks the form of `segment_parents`. A `batch` of 0 is not known."""
    if not isinstance(segment_ids, Tensor):
        raise ValueError("segment_parents says which segment continues which, so it needs a tensor of segment_ids too")
    if not isinstance(parents, Tensor) or parents.dtype not in _INTEGERS or not parents.dtype.is_signed:
        found = getattr(parents, "dtype", type(parents).__name__)
        raise TypeError(f"segment_parents must be a tensor of signed integers, with -1 for a root, got {found}")
    rows = batch or (len(segment_ids) if len(segment_ids) > 1 or not parents.dim() else len(parents))
    if parents.dim() != 2 or parents.shape[0] not in (1, rows) or not parents.shape[1]:
        raise ValueError(f"segment_parents must have shape ({rows} or 1, segments), got {tuple(parents.shape)}")
    if parents.device != segment_ids.device:
        raise ValueError(
            f"segment_parents is on {parents.device} but segment_ids on {segment_ids.device}: move them to one device"
        )
    return parents


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off for x's device. Back ends choose their own precision, and autocast would lower it."""
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else contextlib.nullcontext()


def is_autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}; JAX arrays go to megattn.pallas")
        if x.dtype not in _FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {x.dtype}")
        if x is not q:
            _check_device(name, x, q)
    q_shape, k_shape = q.shape, k.shape
    check_shapes(q_shape, k_shape, v.shape, statically_known_true)
    if is_autocasting(q):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}: cast them, or use torch.autocast"
        )
    return (q, k, v) if k_shape[0] == q_shape[0] else (q, _expand_batch(k, q), _expand_batch(v, q))


def _checked_ids(segment_ids: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    q_ids, k_ids = split_segment_ids(segment_ids, q.shape, k.shape)
    dtype = torch.int32
    for ids in (q_ids,) if k_ids is q_ids else (q_ids, k_ids):
        if not isinstance(ids, Tensor) or ids.dtype not in _INTEGERS:
            raise TypeError(
                f"segment_ids must be torch integers, got {type(ids).__name__} of {ids.dtype}; "
                "turn a padding mask into ids with torch.where(keep, 0, -1)"
            )
        _check_device("segment_ids", ids, q)
        dtype = torch.int64 if ids.dtype in (torch.int64, torch.uint32) else dtype

    def converted(ids: Tensor) -> Tensor:
        return _expand_batch(ids if ids.dtype == dtype else ids.to(dtype), q)

    first = converted(q_ids)
    return first, first if k_ids is q_ids else converted(k_ids)


def _check_sinks(sinks: Tensor, q: Tensor) -> None:
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError(f"sinks must be a floating-point tensor with one logit per query head, got {sinks!r}")
    if sinks.shape != (q.shape[1],):
        raise ValueError(f"sinks must have shape ({q.shape[1]},), one logit per query head, got {tuple(sinks.shape)}")
    _check_device("sinks", sinks, q)


def _check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but q is on {q.device}: move them to one device")


def _expand_batch(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[0] == q.shape[0] else x.expand(q.shape[0], *x.shape[1:])
