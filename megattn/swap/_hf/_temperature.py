"""Llama 4 scales the queries of its layers without RoPE by their index in the row, and not by their position_ids."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megattn.core.positions import positions_from_segments
from megattn.swap import _documents
from megattn.swap._crossings import Crossing
from megattn.swap._hf._ids import Frame


def _is_tuned(module: Any) -> bool:
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def crossings(module: Any) -> list[Crossing]:
    """Returns the crossing of a layer whose queries megattn cannot correct."""
    if not _is_tuned(module):
        return []
    cause = f"attn_temperature_tuning counts along the whole row in layer {module.layer_idx}, which is not swapped"
    return [Crossing("count", cause, module.floor_scale - 1)]


def per_document(module: Any, q: Tensor, frame: Frame, ids: _documents.Ids | None) -> Tensor:
    """Returns the queries with the temperature that they would have if each document of a packed row ran alone."""
    if ids is None or not _is_tuned(module):
        return q

    def temperature(index: Tensor) -> Tensor:
        return torch.log1p(torch.floor((index.float() + 1) / module.floor_scale)) * module.attn_scale + 1  # type: ignore[no-any-return]

    keys = ids[1] if frame.real is None else torch.where(frame.real, ids[1], -1)
    ratio = temperature(positions_from_segments(keys)) / temperature(frame.keys())
    ratio = torch.where(_documents.packed_rows(ids[1], frame.real)[:, None], frame.of_queries(ratio), 1)
    return (q * ratio[:, None, :, None]).to(q.dtype)
