"""The ways in which a model may let packed documents affect each other, and the refusal of the calls that they spoil.

`_leaks` finds most of them by a trial. Those that only long rows show are read from the model's settings here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from megattn.core.positions import positions_from_segments
from megattn.swap import _anatomy, _documents


@dataclass(frozen=True)
class Crossing:
    """One way in which a model lets documents affect each other.

    Attributes:
        kind: "state" carries the contents of earlier tokens along, and so does "unswapped" unless a dense mask parts
            them. "count" counts tokens from the start of the row, and so does "positions" unless the call has
            position_ids. "length" depends on the longest document, and "switch" on whether that exceeds `harmless`.
        cause: The part of the model, and what it does.
        harmless: The most tokens that a row can have without any effect.
        token: The id of a token without which a row has no such effect.
    """

    kind: Literal["state", "unswapped", "count", "positions", "length", "switch"]
    cause: str
    harmless: int = 0
    token: int | None = None


def of_settings(model: nn.Module, deaf: Mapping[str, nn.Module]) -> list[Crossing]:
    """Returns the crossings among the model's own modules. `deaf` has the attention modules that get no ids."""
    modules = dict(_anatomy.own_modules(model))
    found = [
        Crossing("unswapped" if _anatomy.calls_the_interface(module) else "state", f"{name} is not swapped")
        for name, module in deaf.items()
        if module in modules.values()
    ]
    for name, module in modules.items():
        if type(capacity := getattr(module, "expert_capacity", None)) is int:
            found.append(Crossing("count", f"{name} shares its experts' capacity among a row's tokens", capacity))
        if getattr(module, "token_dropout", False) is True and hasattr(module, "mask_token_id"):
            token: Any = module.mask_token_id
            found.append(Crossing("count", f"token_dropout scales {name} by the row's masked tokens", token=token))
    if _anatomy.is_pretrained(model):
        found += _of_rope(model.config, getattr(model.config, "rope_parameters", None))
    # Crossings that differ only in their cause refuse the same calls, so the first of them is enough.
    return list({(x.kind, x.harmless, x.token): x for x in reversed(found)}.values())[::-1]


def _of_rope(config: Any, rope: Any) -> list[Crossing]:
    """RoPE depends only on distances, except in these variants. Each type of layer may have settings of its own."""
    if not isinstance(rope, Mapping):
        return []
    found = [crossing for each in rope.values() for crossing in _of_rope(config, each)]
    kind, original = str(rope.get("rope_type")), rope.get("original_max_position_embeddings", 0)
    if rope.get("llama_4_scaling_beta"):
        found.append(Crossing("positions", "llama_4_scaling_beta scales each query by its position", original))
    if "dynamic" in kind or kind == "longrope":
        limit = original if kind == "longrope" else config.max_position_embeddings
        cause = f"rope_type {kind!r} takes its frequencies from the longest document, once that is over {limit} tokens"
        found.append(Crossing("switch" if kind == "longrope" else "length", cause, limit))
    return found


def refuse_packed(
    crossings: Sequence[Crossing], ids: Tensor, real: Tensor | None, given: Mapping[str, Any], length: int
) -> None:
    """Raises an error if the documents in `ids` [B, S] would affect each other. `length` includes cached tokens."""
    for crossing in crossings:
        if crossing.kind == "positions" and given.get("position_ids") is not None:
            continue
        # A negative segment id is padding to attention, but a layer with a state takes that token in like any other.
        counted = real
        if crossing.kind not in ("state", "unswapped") and given.get("segment_ids") is not None:
            counted = ids >= 0 if real is None else real & (ids >= 0)
        wrong = _documents.packed_rows(ids, counted)
        if crossing.kind in ("length", "switch"):
            wrong = wrong & _lengths_differ(crossing, ids, counted, given.get("position_ids") is not None, length)
        elif crossing.harmless:
            wrong = wrong & (torch.full_like(ids[:, 0], length, dtype=torch.long) > crossing.harmless)
        if crossing.token is not None:
            wrong = wrong & ((given["input_ids"] == crossing.token).any(1) if "input_ids" in given else False)
        fix = "give each document a row of its own, with any padding in attention_mask"
        if crossing.kind == "positions":
            fix = "pass position_ids that restart with each document, or call megattn.swap_attention(model) first"
        _documents.refuse_if(wrong, f"this call packs documents, which would not stay apart: {crossing.cause}; {fix}")


def _lengths_differ(crossing: Crossing, ids: Tensor, real: Tensor | None, restarts: bool, length: int) -> Tensor:
    """Returns the rows with a document that would get other RoPE frequencies if it ran alone."""
    ids = ids if real is None else torch.where(real, ids, -1)
    sizes = positions_from_segments(ids) + positions_from_segments(ids.flip(1)).flip(1) + 1
    longest = torch.where(ids >= 0, sizes, 0).amax() if restarts else torch.full_like(sizes[0, 0], length)
    shorter = sizes <= crossing.harmless if crossing.kind == "switch" else sizes < longest
    return (shorter & (ids >= 0)).any(1) & (longest > crossing.harmless)
