"""The function that transformers calls in place of its own attention."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask
from transformers.utils.output_capturing import _active_collector

from megattn.core.positions import BRANCHES, branches
from megattn.core.tensor_checks import check_parents
from megattn.integrations.transformers.mask_interface import Description, description_of
from megattn.integrations.transformers.mask_rules import Rules, read_rules
from megattn.integrations.transformers.segment_ids import (
    EXPLICIT,
    NEVER_SKIP,
    SOURCES,
    Frame,
    chunk_ids,
    counts_queries,
    document_ids,
    frame_of,
    is_cross,
    of_dropped_keys,
    refuse_leaks,
    remembered,
    with_padding,
    with_received,
    with_temperature_by_document,
)
from megattn.masks import Mask, chunked
from megattn.masks.by_document import counts_tokens
from megattn.masks.queries import is_relative
from megattn.swap.documents import Ids, joined_ids, refuse_if
from megattn.swap.layer import Layer, layer_of
from megattn.swap.leaks import refuse_packed
from megattn.swap.request import Request, check_dense_shape, visible_in, with_dense_mask
from megattn.swap.segment_ids import leaks_around, own_positions, received_ids

# Models pass their keyword arguments all the way down to attention. These arguments do not affect its result.
_IDLE = (
    "cache_position",
    "deterministic",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "return_dict",
    "shift_labels",
    "token_type_ids",
    "use_cache",
)
_UNCHANGED = Layer()


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Computes attention with megattn, behind the signature of transformers' attention interface.

    As in eager attention, the mask decides which keys each query sees. `is_causal` and `sliding_window` apply only when
    there is no mask.
    """
    _check_keywords(module, given)
    layer = layer_of(module) or _UNCHANGED
    description = description_of(attention_mask)
    if description is not None and layer is _UNCHANGED:
        raise ValueError(
            "this model's config names megattn, but the model was never switched to it, and so may let documents leak: "
            'call model.set_attn_implementation("megattn") or megattn.swap_attention(model)'
        )
    given = with_received(module, given, description)
    request = Request(
        query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, bias=position_bias
    )
    if position_bias is not None:
        check_dense_shape("position_bias", position_bias, request)

    if (parents := given.get("segment_parents")) is not None:
        check_parents(parents, given.get("segment_ids"), len(query))
        if attention_mask is not None and (description is None or description.rules is None):
            raise ValueError(
                "segment_parents does not work with a 4-D attention_mask, or with a model's own irregular mask, since "
                "those count along the row: leave out one of them"
            )

    if description is not None:
        request = _described(request, module, description, given, layer.overrides.get("mask"))
    elif attention_mask is None:
        request = _unmasked(request, module, is_causal, sliding_window, given)
    else:
        request = _densely_masked(request, module, attention_mask, given, layer)
    if parents is not None and request.ids is not None:  # Without ids, each row is a single segment.
        request = replace(request, parents=parents.to(query.device))
    return rearrange(layer.attend(request, module.training), "b h s d -> b s h d").contiguous(), None


def _check_keywords(module: nn.Module, given: dict[str, Any]) -> None:
    # Some models drop output_attentions on the way down. Only this private variable then shows that it was requested.
    if given.get("output_attentions") or "attentions" in (_active_collector.get() or ()):
        raise ValueError(
            "output_attentions needs the attention weights, which megattn never holds: "
            "leave it out, or call megattn.swap.restore(model) and use eager attention"
        )
    for name, value in given.items():
        if value is not None and name not in _IDLE and name not in SOURCES and not name.startswith("output_"):
            raise ValueError(
                f"{type(module).__name__} passed {name} to its attention, and megattn does not know what it means: "
                "leave it out of the model's arguments if it is yours, or else leave this layer unswapped"
            )


def _described(
    request: Request, module: nn.Module, description: Description, given: dict[str, Any], override: Any
) -> Request:
    """Applies the mask that a Description stands for. If its rules could not be read, a dense mask is built."""
    overridden, counts = override is not None, counts_tokens(override)
    if overridden and description.rules is None:
        description = replace(description, rules=read_rules(description.arguments["mask_function"], overridden))
    frame, rules = frame_of(description, module, request.q.device, counts), description.rules or Rules()
    if isinstance(override, Mask) and not is_relative(override):
        _refuse_branches(module, frame, given)
    if (description.rows or frame.q_len, frame.k_len) != (request.q.shape[2], request.k.shape[2]):
        if rules.banded or frame.real is not None or description.rules is None:
            raise ValueError(
                f"{type(module).__name__} has {request.q.shape[2]} queries and {request.k.shape[2]} keys, but its "
                f"mask is for {frame.q_len} and {frame.k_len}: attention_mask must cover cached and new tokens"
            )
        return _unmasked(request, module, False, None, given)

    is_tree, mask = given.get("segment_parents") is not None, rules.mask()
    if is_tree and rules.chunk_size is not None:
        mask = chunked(rules.chunk_size) if mask is None else mask & chunked(rules.chunk_size)

    def find_ids() -> tuple[Ids | None, Ids | None]:
        ids = document_ids(frame, rules, given)
        refuse_leaks(module, frame, ids, given)
        chunks = None if overridden or is_tree else chunk_ids(frame, rules, ids, given)
        return ids, joined_ids(with_padding(frame, ids), chunks)

    documents, ids = remembered(description, f"ids {frame.device} {frame.cross} {overridden}", given, find_ids)
    q, slot = with_temperature_by_document(module, request.q, frame, documents, given), frame.slot
    if description.rows is not None:
        ids, slot = ids and (ids[0][:, -description.rows :], ids[1]), slot + (frame.q_len - description.rows)
    request = replace(request, q=q, mask=mask, ids=ids, slot=slot, dropped=frame.dropped, cross=frame.cross)
    if counts and frame.dropped:
        request = replace(request, dropped_ids=of_dropped_keys(frame, ids, given))
    if rules.blocks is not None:
        request = replace(request, blocks=rules.blocks.to(frame.device).expand(frame.batch, -1))
    if description.rules is not None:
        return request
    dense = remembered(description, "dense", {}, lambda: sdpa_mask(**{**description.arguments, **NEVER_SKIP}))
    if description.rows is not None:
        dense = dense[:, :, -description.rows :]
    return with_dense_mask(request, dense.to(frame.device))


def _refuse_branches(module: nn.Module, frame: Frame, given: dict[str, Any]) -> None:
    """Only the caller's own positions are looked at, since on XLA that reads a value back."""
    positions = received_ids(module).get("position_ids")
    if counts_queries(positions, frame) and all(given.get(name) is None for name in EXPLICIT):
        assert positions is not None
        real = None if frame.real is None else frame.of_queries(frame.real)
        found = branches(positions.to(frame.device), real)
        refuse_if(found, BRANCHES)


def _bare_frame(request: Request, cross: bool) -> Frame:
    (batch, _, q_len, _), k_len = request.q.shape, request.k.shape[2]
    return Frame(batch, q_len, k_len, request.q.device, k_len - q_len, 0, None, cross)


def _unmasked(
    request: Request, module: nn.Module, is_causal: bool | None, window: int | None, given: dict[str, Any]
) -> Request:
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    q_len, k_len = request.q.shape[2], request.k.shape[2]
    if causal and q_len not in (1, k_len):
        raise ValueError(
            f"{type(module).__name__} has {q_len} queries, {k_len} keys and no mask that says where the queries sit: "
            "swap the whole model, not a part of it"
        )
    side = window - 1 if window else None
    rules = Rules(side, 0 if causal else side)
    frame = _bare_frame(request, not rules.banded and (q_len != k_len or is_cross(module)))
    ids = document_ids(frame, rules, given)
    refuse_leaks(module, frame, ids, given)
    q = with_temperature_by_document(module, request.q, frame, ids, given)
    return replace(request, q=q, mask=rules.mask(), ids=ids, cross=frame.cross)


def _hides_only_keys(dense: Any, frame: Frame) -> bool:
    return isinstance(dense, Tensor) and frame.q_len == frame.k_len and dense.shape[1:] == (1, 1, frame.k_len)


def _densely_masked(request: Request, module: nn.Module, dense: Any, given: dict[str, Any], layer: Layer) -> Request:
    """Applies a 4-D mask that the caller supplied.

    Positions may repeat under such a mask, as in a tree of speculative drafts, so they are not used to find documents.
    The exception is a mask that holds only padding, which some encoders build from a [batch, length] mask.
    """
    if request.q.shape[2] != request.k.shape[2]:
        for name in ("mask", "score_mod"):
            if name in layer.overrides:
                raise ValueError(
                    f"a 4-D attention_mask does not say where the queries sit in the cache, which the {name} override "
                    "must know: pass a [batch, length] mask, and swap the whole model"
                )
    frame = _bare_frame(request, is_cross(module))
    sources = {name: given.get(name) for name in EXPLICIT}
    if _hides_only_keys(dense, frame) and own_positions(module):
        sources["position_ids"] = received_ids(module)["position_ids"]
        frame = replace(frame, real=visible_in(dense)[:, 0, 0])
    ids = document_ids(frame, Rules(), sources)
    refuse_leaks(module, frame, ids, given)
    request = with_dense_mask(replace(request, ids=ids, cross=frame.cross), dense)
    stateful = [leak for leak in leaks_around(module) if leak.kind == "state"]
    if stateful and request.visible is not None and not frame.cross and frame.q_len == frame.k_len:
        # In an irregular mask, a document starts at each real token that does not see the real token before it.
        visible = request.visible.expand(-1, -1, frame.q_len, frame.k_len)
        real, linked = (visible.diagonal(offset, 2, 3).any(1) for offset in (0, -1))
        starts = torch.nn.functional.pad((real[:, 1:] & real[:, :-1] & ~linked).int(), (1, 0))
        refuse_packed(stateful, starts, None, {}, frame.k_len)
    if frame.cross or request.ids is None:
        return request
    # The ids now include the documents that the mask describes. Its hidden keys are padding.
    frame = replace(frame, real=request.ids[1] >= 0)
    refuse_packed(stateful, request.ids[1], frame.real, {}, frame.k_len)
    return replace(request, q=with_temperature_by_document(module, request.q, frame, request.ids, given))
