"""What a layer learns about the call of its model, whether the layer is swapped or runs its own attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from megattn.swap import _crossings, _documents, _segments
from megattn.swap._hf import _ids, _temperature
from megattn.swap._hf._mask import Description

NEVER_SKIP: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def with_received(module: nn.Module, given: dict[str, Any], description: Description | None) -> dict[str, Any]:
    """Returns `given`, plus the ids that the model was called with but did not pass down to this layer.

    An outer model's position_ids describe the text of its decoder, so they are added only for causal layers.
    """
    received = _segments.received(module)
    if description is not None and not torch.compiler.is_compiling():
        # No hook can bring the ids of a model's first call back for its backward pass, so the mask keeps them.
        if is_recomputing():
            received = description.memo.get("first call", received)
        elif any(inbox.came_late for inbox in _segments.inboxes_of(module)):
            description.memo["first call"] = received
    causal = description is not None and (description.rules is None or description.rules.right == 0)
    placed = causal or (description is not None and _segments.own_positions(module))
    missing = [name for name in received if given.get(name) is None and (placed or name != "position_ids")]
    return {**given, **{name: received[name] for name in missing}}


def is_recomputing() -> bool:
    """Says whether checkpointing is running a layer again in a backward pass, which torch does not tell in public."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() >= 0


def is_cross(module: nn.Module) -> bool:
    """Returns whether the module is cross-attention. No single attribute says so in every model family."""
    in_decoder = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    return bool(getattr(module, "is_cross_attention", False) or in_decoder or "CrossAtt" in type(module).__name__)


def frame_of(description: Description, module: nn.Module, device: torch.device, counts: bool = False) -> _ids.Frame:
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
    return _ids.Frame(batch, q_len, k_len, device, slot, description.dropped, real, cross, whole)


def refuse_crossings(
    module: nn.Module, frame: _ids.Frame, ids: _documents.Ids | None, given: dict[str, Any], swapped: bool = True
) -> None:
    """Raises an error if the call has documents that the rest of the model would not keep apart."""
    crossings = _segments.crossings_around(module) + ([] if swapped else _temperature.crossings(module))
    if not crossings or ids is None or frame.cross:
        return
    # What the model received says whether the caller gave position_ids. `given` may hold the model's default ones,
    # which have no documents, and checking those on XLA would read them back in every step.
    received = _segments.received(module)
    if received or frame.device.type != "xla" or any(given.get(name) is not None for name in _ids.EXPLICIT):
        _crossings.refuse_packed(crossings, ids[1], frame.real, received or given, frame.dropped + frame.k_len)


def remembered(description: Description, name: str, given: dict[str, Any], work_out: Any) -> Any:
    """Returns `work_out()`, cached in the description under `name`.

    The first layer computes the value. A later layer computes it again only if it was given different id tensors.
    """
    if torch.compiler.is_compiling():
        return work_out()
    sources, known = [given.get(source) for source in _ids.SOURCES], description.memo.get(name)
    if known is None or any(old is not new for old, new in zip(known[0], sources, strict=True)):
        known = description.memo[name] = sources, work_out()
    return known[1]
