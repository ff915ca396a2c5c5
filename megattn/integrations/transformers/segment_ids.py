"""Derives the segment ids of one call from its padding, its KV cache and any description of its documents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megattn.integrations.transformers.mask_interface import Description
from megattn.integrations.transformers.mask_rules import Rules
from megattn.swap.documents import (
    Ids,
    carry_forward,
    check_ids,
    from_offsets,
    from_positions,
    is_readable,
    packed_rows,
    positions_in,
    unless_uniform,
)
from megattn.swap.family import DocumentLeak
from megattn.swap.leaks import refuse_packed
from megattn.swap.segment_ids import contexts_of, leaks_around, own_positions, received_ids

EXPLICIT = ("segment_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
SOURCES = (*EXPLICIT, "position_ids", "segment_parents")
NEVER_SKIP: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


@dataclass(frozen=True)
class Frame:
    """The sizes of one attention call, and the place of its queries among its keys."""

    batch: int
    q_len: int
    k_len: int
    device: torch.device
    slot: int | Tensor  # the first query's index among the keys
    dropped: int  # the number of earlier keys that a sliding cache has dropped
    real: Tensor | None  # [B, Sk], False for padding
    cross: bool  # whether this is cross-attention, where the queries have no place among the keys
    whole: Tensor | None = None  # as `real`, for the tokens so far, whether or not the cache still has them

    def keys(self) -> Tensor:
        return torch.arange(self.k_len, device=self.device)[None]

    def of_queries(self, x: Tensor) -> Tensor:
        """Selects the entries of `x` [B, Sk] that belong to the queries, which gives [B, Sq]."""
        if self.q_len == self.k_len:
            return x
        return x.index_select(1, torch.arange(self.q_len, device=self.device) + self.slot)

    def of_keys(self, x: Tensor) -> Tensor:
        """Extends `x` from [B, Sq] to [B, Sk]. The cached keys repeat the first query's entry."""
        if self.q_len == self.k_len:
            return x
        return x.index_select(1, (self.keys()[0] - self.slot).clamp(0, self.q_len - 1))


def document_ids(frame: Frame, rules: Rules, given: Mapping[str, Any]) -> Ids | None:
    """Returns ids that say which tokens share a document, ignoring padding. None means that no ids are needed."""
    if any(given.get(name) is not None for name in EXPLICIT):
        return unless_uniform(_explicit(frame, given))
    if rules.documents is not None and not frame.cross:
        return rules.documents.to(frame.device, torch.int32), rules.documents.to(frame.device, torch.int32)
    positions = given.get("position_ids")
    if frame.cross or not counts_queries(positions, frame):
        return None
    return unless_uniform(_from_positions(frame, positions.to(frame.device, torch.int32)))  # type: ignore[union-attr]


def with_padding(frame: Frame, ids: Ids | None) -> Ids | None:
    """Returns `ids` with the padded keys hidden.

    Padded queries keep their ids, so that they give the same output as in the model's own attention.
    """
    if frame.real is None:
        return ids
    q_ids, k_ids = ids or (torch.zeros(1, frame.q_len, dtype=torch.int32, device=frame.device), 0)
    return unless_uniform((q_ids, torch.where(frame.real, k_ids, -1).to(q_ids.dtype)))


def chunk_ids(frame: Frame, rules: Rules, ids: Ids | None, given: Mapping[str, Any]) -> Ids | None:
    """Returns ids that number the chunks of chunked attention, or None if the rules have no chunks.

    Chunks restart at each row's first real token and at each document, so no static mask can describe them.
    """
    if rules.chunk_size is None or rules.chunk_start is None:
        return None
    index, start = frame.keys() + frame.dropped, rules.chunk_start.to(frame.device)[:, None]
    if frame.dropped:
        start = torch.maximum(start, _start_before_cache(frame, given))
    if rules.positions is not None:
        index = rules.positions.to(frame.device)
    elif ids is not None:
        begins = (ids[1] != ids[1].roll(1, 1)) & (frame.keys() > 0)
        start = torch.maximum(start, carry_forward(torch.where(begins, index, -1)))
    chunk = ((index - start) // rules.chunk_size % frame.k_len).to(torch.int32)
    return frame.of_queries(chunk), chunk


def _start_before_cache(frame: Frame, given: Mapping[str, Any]) -> Tensor:
    """Returns where the document of the oldest cached key began, [B, 1]. The cache may have dropped that token."""
    ids = given.get("seq_idx") if given.get("segment_ids") is None else given["segment_ids"]
    if ids is not None:
        ids, index = ids[:, : frame.dropped + 1].to(frame.device), torch.arange(frame.dropped + 1, device=frame.device)
        return torch.where(ids != ids.roll(1, 1), index, 0).amax(1, keepdim=True)
    if not counts_queries(given.get("position_ids"), frame):
        return frame.keys()[:, :1]
    start = frame.dropped + frame.slot - given["position_ids"][:, :1].to(frame.device)
    if frame.whole is not None:  # Padding after a real token also makes positions lag, and starts no document.
        start = torch.where((frame.whole[:, :-1] & ~frame.whole[:, 1:]).any(1, keepdim=True), 0, start)
    return start  # type: ignore[no-any-return]


def of_dropped_keys(frame: Frame, ids: Ids | None, given: Mapping[str, Any]) -> Tensor:
    """Returns ids [B, dropped] for the keys that a sliding cache has dropped, to go before those in `ids`."""
    real = torch.ones(frame.batch, frame.dropped, dtype=torch.bool, device=frame.device)
    real = real if frame.whole is None else frame.whole[:, : frame.dropped]
    own = real.new_zeros(1, 1, dtype=torch.int32) if ids is None else ids[0][:, :1]
    explicit = given.get("seq_idx") if given.get("segment_ids") is None else given["segment_ids"]
    if explicit is not None:
        explicit = explicit.to(frame.device)
        real = real & (explicit[:, : frame.dropped] == explicit[:, -frame.q_len, None])
    elif counts_queries(given.get("position_ids"), frame):  # The first query's position counts its document's tokens.
        kept = (frame.keys() < frame.slot) if frame.real is None else frame.real & (frame.keys() < frame.slot)
        missing = given["position_ids"][:, :1].to(frame.device) - kept.sum(1, keepdim=True)
        real = real & (real.flip(1).int().cumsum(1).flip(1) <= missing)
    return torch.where(real, own, -1)


def counts_queries(positions: Any, frame: Frame) -> bool:
    """Returns whether `positions` holds one integer for each query token.

    Images and audio have positions of other shapes and dtypes, which say nothing about documents.
    """
    if not isinstance(positions, Tensor) or positions.is_floating_point() or positions.dim() != 2:
        return False
    return positions.shape[0] in (1, frame.batch) and positions.shape[1] == frame.q_len


def _from_positions(frame: Frame, positions: Tensor) -> Ids:
    real = None if frame.real is None else frame.of_queries(frame.real)
    q_ids = from_positions(positions, real)
    if frame.q_len == frame.k_len:
        return q_ids, q_ids
    return q_ids, torch.where(_of_earlier_documents(frame, positions[:, :1], real), -1, frame.of_keys(q_ids))


def _of_earlier_documents(frame: Frame, position: Tensor, real_queries: Tensor | None) -> Tensor:
    """Returns which cached keys belong to documents before that of the first query.

    A query at position p continues a document that holds the last p cached tokens, and none before them.
    """
    keys = frame.keys()
    if frame.real is None or real_queries is None:
        return keys < frame.slot - position
    cached = (frame.real & (keys < frame.slot)).to(torch.int32)
    later = cached.sum(1, keepdim=True) - cached.cumsum(1)
    # After right padding, generate() counts on from the last pad's position, which starts no document.
    counts_from_padding = (~frame.real & (keys == frame.slot - position)).any(1, keepdim=True)
    return (later >= position) & (cached > 0) & real_queries[:, :1] & ~counts_from_padding


def _explicit(frame: Frame, given: Mapping[str, Any]) -> Ids:
    segment_ids, offsets = given.get("segment_ids"), (given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k"))
    has_offsets = offsets[0] is not None or offsets[1] is not None
    if segment_ids is not None and (has_offsets or given.get("seq_idx") is not None):
        raise ValueError("segment_ids and cu_seq_lens_q or seq_idx each describe the documents: pass only one")
    if has_offsets:
        return _from_offsets(frame, *offsets)
    name = "seq_idx" if segment_ids is None else "segment_ids"
    if frame.cross:
        raise ValueError(f"{name} describe one sequence, but cross-attention joins two: leave them out")
    length = frame.dropped + int(frame.slot) + frame.q_len
    ids = check_ids(name, given[name], frame.batch, length).to(frame.device)[:, frame.dropped :]
    k_ids = (
        ids if ids.shape[1] == frame.k_len else torch.nn.functional.pad(ids, (0, frame.k_len - ids.shape[1]), value=-1)
    )
    return ids[:, ids.shape[1] - frame.q_len :], k_ids


def _from_offsets(frame: Frame, q_offsets: Tensor | None, k_offsets: Tensor | None) -> Ids:
    """Converts cu_seq_lens offsets to ids. The offsets count through the flattened batch, row after row."""

    def ids(name: str, offsets: Tensor | None, length: int) -> Tensor:
        if offsets is None:
            raise ValueError(f"{name} is missing: pass both cu_seq_lens_q and cu_seq_lens_k")
        return from_offsets(name, offsets, frame.batch * length).view(-1, length).to(frame.device)

    q_ids = ids("cu_seq_lens_q", q_offsets, frame.q_len)
    if frame.cross:
        return q_ids, ids("cu_seq_lens_k", k_offsets, frame.k_len)
    if frame.q_len != frame.k_len and int(frame.slot) + frame.dropped:
        raise ValueError(
            "cu_seq_lens_q cannot describe cached tokens: pass position_ids, or segment_ids for all tokens"
        )
    k_ids = ids("cu_seq_lens_k", k_offsets, frame.q_len)
    if is_readable(q_ids) and not torch.equal(q_ids, k_ids):
        raise ValueError(f"in self-attention cu_seq_lens_q {q_offsets} must equal cu_seq_lens_k {k_offsets}")
    return q_ids, frame.of_keys(k_ids)


def _is_tuned(module: Any) -> bool:
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def temperature_leaks(module: Any) -> list[DocumentLeak]:
    """Returns the leak of a layer whose queries megattn cannot correct."""
    if not _is_tuned(module):
        return []
    cause = f"attn_temperature_tuning counts along the whole row in layer {module.layer_idx}, which is not swapped"
    return [DocumentLeak("count", cause, module.floor_scale - 1)]


def with_temperature_by_document(
    module: Any, q: Tensor, frame: Frame, ids: Ids | None, given: Mapping[str, Any]
) -> Tensor:
    """Returns the queries with the temperature that they would have if each document of a packed row ran alone."""
    if ids is None or not _is_tuned(module):
        return q

    def temperature(index: Tensor) -> Tensor:
        return torch.log1p(torch.floor((index.float() + 1) / module.floor_scale)) * module.attn_scale + 1  # type: ignore[no-any-return]

    keys = ids[1] if frame.real is None else torch.where(frame.real, ids[1], -1)
    ratio = temperature(positions_in(keys, given)) / temperature(frame.keys())
    ratio = torch.where(packed_rows(ids[1], frame.real)[:, None], frame.of_queries(ratio), 1)
    return (q * ratio[:, None, :, None]).to(q.dtype)


def with_received(module: nn.Module, given: dict[str, Any], description: Description | None) -> dict[str, Any]:
    """Returns `given`, plus the ids that the model was called with but did not pass down to this layer.

    An outer model's position_ids describe the text of its decoder, so they are added only for causal layers.
    """
    received = received_ids(module)
    causal = description is not None and (description.rules is None or description.rules.right == 0)
    placed = causal or (description is not None and own_positions(module))
    missing = [name for name in received if given.get(name) is None and (placed or name != "position_ids")]
    return {**given, **{name: received[name] for name in missing}}


def is_cross(module: nn.Module) -> bool:
    """Returns whether the module is cross-attention. No single attribute says so in every model family."""
    in_decoder = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    return bool(getattr(module, "is_cross_attention", False) or in_decoder or "CrossAtt" in type(module).__name__)


def frame_of(description: Description, module: nn.Module, device: torch.device, counts: bool = False) -> Frame:
    batch, q_len, k_len = (description.arguments[name] for name in ("batch_size", "q_length", "kv_length"))
    rules, slot, real = description.rules, description.slot, description.real
    if isinstance(slot, Tensor):
        slot, apart = slot.to(device), False
    else:
        apart = slot + q_len != k_len
    cross = is_cross(module) if rules is None else not rules.banded and (apart or is_cross(module))
    # The whole mask grows with each token. Reading it where it is not needed would make torch.compile trace again.
    whole = (
        description.arguments["attention_mask"]
        if description.dropped and (counts or (rules and rules.chunk_size))
        else None
    )
    real, whole = (x if x is None else x.to(device).bool() for x in (real, whole))
    return Frame(batch, q_len, k_len, device, slot, description.dropped, real, cross, whole)


def _leaks_outside(module: Any) -> list[DocumentLeak]:
    """A block that was swapped alone cannot see the model that runs it, whose other layers get no ids."""
    contexts, total = contexts_of(module), getattr(getattr(module, "config", None), "num_hidden_layers", 0)
    if not contexts or any(x.of_a_library or x.layer_count >= total for x in contexts):
        return []
    count = max([x.layer_count for x in contexts])
    cause = f"only {count} of the {total} layers in its config were swapped together, without their model"
    return [DocumentLeak("unswapped", cause)]


def refuse_leaks(module: nn.Module, frame: Frame, ids: Ids | None, given: dict[str, Any], swapped: bool = True) -> None:
    """Raises an error if the call has documents that the rest of the model would not keep apart."""
    leaks = leaks_around(module) + _leaks_outside(module) + ([] if swapped else temperature_leaks(module))
    if not leaks or ids is None or frame.cross:
        return
    # What the model received says whether the caller gave position_ids. `given` may hold the model's default ones,
    # which have no documents, and checking those on XLA would read them back in every step.
    received = received_ids(module)
    if received or frame.device.type != "xla" or any(given.get(name) is not None for name in EXPLICIT):
        refuse_packed(leaks, ids[1], frame.real, received or given, frame.dropped + frame.k_len)


def remembered(description: Description, name: str, given: dict[str, Any], work_out: Any) -> Any:
    """Returns `work_out()`, cached in the description under `name`.

    The first layer computes the value. A later layer computes it again only if it was given different id tensors.
    """
    if torch.compiler.is_compiling():
        return work_out()
    sources, known = [given.get(source) for source in SOURCES], description.memo.get(name)
    if known is None or any(old is not new for old, new in zip(known[0], sources, strict=True)):
        known = description.memo[name] = sources, work_out()
    return known[1]
