"""Makes a model that embeds absolute positions count them from the start of each document."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megattn.core.positions import positions_from_segments
from megattn.swap import _documents


def restarting(given: Mapping[str, Any], arguments: Mapping[str, Any], first: int) -> Tensor | None:
    """Returns position_ids for a call of a transformers model, or None if the call names no documents.

    Args:
        given: The call's descriptions of its documents.
        arguments: All of the call's arguments, by name.
        first: The position of a document's first token.
    """
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return None
    batch, length = tokens.shape[:2]
    ids = given.get("segment_ids", given.get("seq_idx"))
    if ids is None and "cu_seq_lens_q" in given:
        ids = _documents.from_offsets("cu_seq_lens_q", given["cu_seq_lens_q"], batch * length).view(batch, length)
    if not _fits(ids, batch, length):
        return None  # the attention layers say what is wrong with ids of another shape
    ids, real = ids.to(tokens.device), arguments.get("attention_mask")
    if isinstance(real, Tensor) and real.dim() == 2 and real.shape[1] == ids.shape[1]:
        ids = torch.where(real.to(ids.device).bool(), ids, -1)
    positions = torch.where(ids >= 0, positions_from_segments(ids), 0) + first
    return positions[:, ids.shape[1] - length :].expand(batch, -1)


def restarted(index: Tensor, ids: Any, name: str) -> Tensor:
    """Returns the positions with which a model's table `name` is to be read, in place of the model's own `index`."""
    if not _fits(ids, None, 0):
        return index
    ids = ids.to(index.device)
    if _documents.readable(ids) and not _documents.packed_rows(ids, None).any():
        return index
    if index.dim() not in (1, 2) or not _fits(ids, None if index.dim() == 1 or len(index) == 1 else len(index), 0):
        shape = "[length] or [batch, length]"
        _documents.refuse_if(_documents.packed_rows(ids, None), f"segment_ids need {name} to take positions {shape}")
        return index
    length, within = index.shape[-1], positions_from_segments(ids)
    # The table may keep its first rows for another purpose. `index` then starts above the number of cached tokens.
    first = index[..., :1] - (ids.shape[1] - length)
    positions = within[:, ids.shape[1] - length :] + first
    counts_on = (index - index[..., :1] == torch.arange(length, device=index.device)).all(-1, keepdim=True)
    positions = torch.where(counts_on, positions, index)  # Any other positions are the caller's own.
    return positions[0] if index.dim() == 1 and ids.shape[0] == 1 else positions


def _fits(ids: Any, batch: int | None, length: int) -> bool:
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool or ids.dim() != 2:
        return False
    return (batch is None or ids.shape[0] == 1 or ids.shape[0] == batch) and ids.shape[1] >= length
