"""Makes an operand of a mask's selections."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megattn.core.call import Call
from megattn.core.split import Split
from megattn.masks.selection import Selected, selected_in, with_chosen


def with_selection(call: Call) -> Call:
    """Returns the call with `Operands.selection`, and with a mask that holds no tensor of indices."""
    mask, (batch, _, q_len, _), (_, kv_heads, k_len, _) = call.settings.mask, call.q.shape, call.k.shape
    assert mask is not None
    check_strategy(call.settings.split)
    parts, columns = selected_in(mask), []
    for part in parts:
        part.check_shape(batch, kv_heads, q_len)
        starts = part.indices if part.are_starts else part.starts(_indices(part, call.q), q_len, k_len).int()
        columns.append(starts if starts.shape[0] == batch else starts.expand(batch, -1, -1, -1))
    if len(columns) > 1:
        groups = max([x.shape[1] for x in columns])
        columns = [torch.cat([x.expand(-1, groups, -1, -1) for x in columns], 3)]
    return Call(call.settings._replace(mask=with_chosen(mask, parts)), call.operands._replace(selection=columns[0]))


def check_strategy(split: Split | None) -> None:
    if split is not None and split.strategy != "all_gather":
        raise ValueError(
            f"blocks that are selected at run time do not work with the strategy {split.strategy!r}: use 'all_gather'"
        )


def _indices(part: Selected, q: Tensor) -> Tensor:
    x: Any = part.indices
    if not isinstance(x, Tensor):
        raise TypeError(f"selected's indices must be a torch tensor, got {type(x).__name__}: use torch.as_tensor")
    if x.device != q.device:
        raise ValueError(f"selected's indices are on {x.device} but q is on {q.device}: move them to one device")
    whole: Tensor = x.full_tensor() if hasattr(x, "full_tensor") else x
    return whole if whole.dtype == torch.int32 else whole.long()
