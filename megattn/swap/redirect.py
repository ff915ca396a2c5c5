"""Hands the attention calls that a module's own code makes to that module's swapped layer.

Such a call says nothing of caches or documents. All that is known of them lies in its shapes and its mask.
"""

from __future__ import annotations

import math
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megattn.masks.queries import has_mods
from megattn.swap.documents import refuse_if
from megattn.swap.layer import Layer, Overrides, layer_of
from megattn.swap.registered import with_received_ids
from megattn.swap.request import Request, check_dense_shape, visible_in, with_dense_mask
from megattn.swap.segment_ids import own_positions, received_ids

_BY_POSITION = ("mask", "score_mod", "selector")  # the overrides that must know where each token stands


class Running:
    """One call of a swapped module's forward."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.calls = module, 0
        self.saving = None if torch.compiler.is_compiling() else _saving()


def _saving() -> tuple[bool, Any]:
    """Returns how autograd keeps tensors just now, which either kind of checkpoint changes."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


class _Threads(threading.local):
    def __init__(self) -> None:
        self.running: Running | None = None  # torch.compile would take a default on the class for the value.


threads = _Threads()


def needs_a_dense_mask() -> bool:
    """Says whether the running module's mask will be replaced or packed, for which its parts must be told apart."""
    if threads.running is None or (layer := layer_of(module := threads.running.module)) is None:
        return False
    return "mask" in layer.overrides or "selector" in layer.overrides or "segment_ids" in received_ids(module)


def answer(request: Request, dense: Tensor | None, options: Overrides) -> list[Tensor]:
    """Returns `Layer.results`. `dense` is a boolean or additive mask, and `options` are the caller's own overrides."""
    options = {name: value for name, value in options.items() if value is not None}
    if (running := threads.running) is None:
        return Layer(options).results(request if dense is None else _with_exact_mask(request, dense), True)
    kind = type(running.module).__name__
    if options:
        raise ValueError(f"a swapped {kind} passes {', '.join(options)}: give that to swap_attention")
    if running.saving and running.saving[0] and not torch.compiler.is_compiling() and running.saving != _saving():
        raise ValueError(
            f"a swapped {kind} calls attention under a checkpoint or no_grad of its own, and a recomputation would "
            "miss the swap: checkpoint the whole module"
        )
    running.calls += 1
    threads.running = None  # The back ends' own calls are not the module's.
    try:
        return _answer_for(running.module, request, dense)
    finally:
        threads.running = running


def _answer_for(module: nn.Module, given: Request, dense: Tensor | None) -> list[Tensor]:
    layer = layer_of(module)
    assert layer is not None
    counts = any(name in layer.overrides for name in _BY_POSITION)
    is_read = dense is not None and (counts or _is_worth_reading(given))
    if dense is not None and is_read:
        given, dense = _without_unfilled_slots(given, dense)
    request = with_received_ids(module, given)
    if request.ids is None and not request.cross and not has_mods(request.mask) and own_positions(module):
        _check_positions(module, request, dense)
    if dense is not None:
        if request is not given:
            _check_documents(module, request, dense)
        request = with_dense_mask(request, dense) if is_read else _with_exact_mask(request, dense)
    if counts and not request.cross and not torch.is_grad_enabled():
        _check_cache(layer, module, request)
    return layer.results(request, module.training or request.dropout > 0)


def _check_positions(module: nn.Module, request: Request, dense: Tensor | None) -> None:
    """transformers' trainers mark packed documents by position_ids alone, which a module's own code may not heed."""
    positions, length = received_ids(module)["position_ids"], request.k.shape[2]
    if positions.dim() != 2 or not positions.shape[1] == request.q.shape[2] == length:
        return
    wrong = positions.diff() <= 0
    if dense is not None:
        visible = visible_in(dense[:, 0]).expand(-1, length, length)
        wrong = wrong & visible.diagonal(-1, 1, 2) & visible.diagonal(0, 1, 2)[:, 1:]
    refuse_if(
        wrong,
        f"position_ids start again, but {type(module).__name__} would let those documents see each other: "
        "pass segment_ids, with zeros if the row is one document",
    )


def _check_documents(module: nn.Module, request: Request, dense: Tensor) -> None:
    """Within a document, the module's mask must depend on distances alone. A short trial may not show chunks."""
    check_dense_shape("attn_mask", dense, request)
    q_ids, k_ids = request.ids_or_zeros()
    visible = visible_in(dense).expand(-1, -1, q_ids.shape[1], k_ids.shape[1])
    together = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] >= 0) & (k_ids != k_ids[:, :1])[:, None]
    refuse_if(
        (visible[..., 1:, 1:] != visible[..., :-1, :-1]) & (together[:, 1:, 1:] & together[:, :-1, :-1])[:, None],
        f"this call packs documents, but the mask of {type(module).__name__} counts from the start of the row, or has "
        "other documents or padding: give each document a row, or mark the same padding by negative segment_ids",
    )


def _is_worth_reading(request: Request) -> bool:
    """Reading a mask would end a compiled graph. With a cache on XLA, each step would also compile anew."""
    is_cached_on_xla = request.q.device.type == "xla" and request.q.shape[2] < request.k.shape[2]
    return not (torch.compiler.is_compiling() or request.q.is_meta or is_cached_on_xla or not request.q.numel())


def _with_exact_mask(request: Request, dense: Tensor) -> Request:
    """A very negative number hides a key only beside a visible one, since the softmax ignores a shift of all scores."""
    check_dense_shape("attn_mask", dense, request)
    visible = visible_in(dense)
    if dense.is_floating_point():
        visible = visible | ((dense > -math.inf) & ~visible.any(3, keepdim=True))
        bias = torch.where(visible, dense, 0)
        if dense.requires_grad or not _is_worth_reading(request) or bias.any():
            request = replace(request, bias=bias)
    return with_dense_mask(request, visible) if _is_worth_reading(request) else replace(request, visible=visible)


@torch.compiler.disable
def _without_unfilled_slots(request: Request, dense: Tensor) -> tuple[Request, Tensor]:
    """A static cache has slots for later tokens, which its mask hides. Without them, the last query is the last key."""
    check_dense_shape("attn_mask", dense, request)
    q_len, k_len = request.q.shape[2], request.k.shape[2]
    if q_len >= k_len or dense.shape[3] == 1:
        return request, dense
    ends = (visible_in(dense).any(1).any(1) * torch.arange(1, k_len + 1, device=dense.device)).amax(1).clamp(min=q_len)
    end, is_ragged = int(ends.max()), bool(ends.min() < ends.max())  # Ragged rows have no one place for their queries.
    k, v = request.k[:, :, :end], request.v[:, :, :end]
    return replace(request, k=k, v=v, cross=request.cross or is_ragged), dense[..., :end]


def _check_cache(layer: Layer, module: nn.Module, request: Request) -> None:
    """A cache that slides or wraps round no longer begins with the prompt's first key."""
    if not request.k.numel():
        return
    first = request.k[:, 0, 0].detach()
    if request.q.shape[2] == request.k.shape[2]:
        layer.first_keys = first.clone()
    elif layer.first_keys is not None and layer.first_keys.device == first.device:
        refuse_if(
            ~(first[:, None] == layer.first_keys.to(first.dtype)).all(2).any(1),
            f"the overrides of this {type(module).__name__} need to know each key's position, but its cache no longer "
            "begins with the latest prompt's first token: generate one batch at a time, and keep all keys",
        )
