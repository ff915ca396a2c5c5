"""Segment ids from the other ways in which models describe documents, and positions that restart with each one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.core.tensor_checks import check_token_ids
from megattn.core.trees import path_positions

Ids = tuple[Tensor, Tensor]  # of the queries and of the keys


def is_readable(x: Tensor) -> bool:
    """Says whether the tensor's values can be read without cutting a compiled graph in two."""
    return x.device.type not in ("xla", "meta") and not torch.compiler.is_compiling()


def check_ids(name: str, ids: object, batch: int, length: int) -> Tensor:
    return check_token_ids(name, ids, batch, length, ", cached tokens included")


def from_offsets(name: str, offsets: Tensor, length: int, lengths: Tensor | None = None, reads: bool = True) -> Tensor:
    """Returns [length] ids from cumulative lengths. Tokens past the last offset, or past their document's entry in
    `lengths`, are padding. Without `reads`, only offsets on the CPU are checked.
    """
    is_checked = is_readable(offsets) and (reads or offsets.is_cpu)
    if offsets.dim() != 1 or len(offsets) < 2:
        raise ValueError(f"{name} must list 0 and then each document's end, got shape {tuple(offsets.shape)}")
    if is_checked and (offsets[0] != 0 or offsets[-1] > length or (offsets.diff() < 0).any()):
        raise ValueError(f"{name} must rise from 0 to at most the {length} tokens, got {offsets.tolist()}")
    starts, ends = offsets[:-1], offsets[1:] if lengths is None else offsets[:-1] + lengths
    if is_checked and (ends > offsets[1:]).any():
        raise ValueError(f"{name} {offsets.tolist()} leaves no room for documents of {(ends - starts).tolist()} tokens")
    begun, ended = (_passed(edges, length) for edges in (starts, ends))
    return torch.where(begun > ended, ended, -1)


def _passed(edges: Tensor, length: int) -> Tensor:
    """Returns, for each token, how many of the rising edges lie at or before it."""
    index = torch.arange(length, dtype=edges.dtype, device=edges.device)
    if edges.device.type == "xla":  # torch_xla would run searchsorted on the host, and XLA fuses this sum
        return (index[:, None] >= edges).sum(1, dtype=torch.int32)
    return torch.searchsorted(edges.contiguous(), index, right=True, out_int32=True)


def from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    """Starts a document where the position fails to rise. Padding, whose positions mean nothing, starts none."""
    if real is not None:
        positions = carry_forward(torch.where(real, positions, -1))
    before = F.pad(positions, (1, 0), value=-1)[:, :-1]  # Slicing first would make torch.export refuse a length of 2.
    restarts = (positions <= before) & (before >= 0)
    return _count(restarts if real is None else restarts & real)


def carry_forward(x: Tensor) -> Tensor:
    """Replaces each negative value by the last one before it that is not."""
    if x.device.type != "xla":
        return x.gather(1, torch.where(x >= 0, torch.arange(x.shape[1], device=x.device), 0).cummax(1).values)
    # torch_xla lowers cummax and gather to S x S work. Its lengths are static, so a loop of log2(S) steps can serve.
    shift = 1
    while shift < x.shape[1]:
        x = torch.where(x >= 0, x, F.pad(x[:, :-shift], (shift, 0), value=-1))
        shift *= 2
    return x


def packed_rows(ids: Tensor, real: Tensor | None) -> Tensor:
    """Returns, for each row, whether a token of some document follows a real token that is not of that document."""
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
    first = torch.where(real & (_count(real) == 1), ids, 0).sum(1, keepdim=True)
    return (real & (ids >= 0) & (_count(real & (ids != first)) > 0)).any(1)


def _count(flags: Tensor) -> Tensor:
    return flags.to(torch.int32).cumsum(1, dtype=torch.int32)  # on torch_xla, the sum of booleans would be boolean


def refuse_if(wrong: Tensor, message: str) -> None:
    """Raises an error if any value is True. A compiled graph raises it as a RuntimeError when it runs."""
    if torch.compiler.is_compiling():
        torch._assert_async(~wrong.any(), message)  # torch has no public assertion on a tensor's values
    elif not wrong.is_meta and wrong.any():
        raise ValueError(message)


def joined_ids(first: Ids | None, second: Ids | None) -> Ids | None:
    """Returns ids under which two tokens attend only if they do under both of these. The values of `second` must be
    below its length.
    """
    if first is None or second is None:
        return second if first is None else first
    span = max(ids.shape[1] for ids in second)
    q_ids, k_ids = (torch.where(b < 0, -1, a.long() * span + b) for a, b in zip(first, second, strict=True))
    return q_ids, k_ids


def unless_uniform(ids: Ids | None) -> Ids | None:
    """Returns None in place of ids that hide nothing, since calls without ids take faster paths."""
    if ids is None or not is_readable(ids[0]) or not ids[0].numel():
        return ids
    first = ids[0][:, :1]
    return None if ((ids[0] == first).all() & (ids[1] == first).all() & (first >= 0).all()) else ids


def restarting_positions(given: Mapping[str, Any], arguments: Mapping[str, Any], first: int) -> Tensor | None:
    """Returns position_ids for a call of a library's model, or None if the call names no documents.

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
        ids = from_offsets("cu_seq_lens_q", given["cu_seq_lens_q"], batch * length).view(batch, length)
    if not _fits(ids, batch, length):
        return None  # the attention layers say what is wrong with ids of another shape
    ids, real = ids.to(tokens.device), arguments.get("attention_mask")
    if isinstance(real, Tensor) and real.dim() == 2 and real.shape[1] == ids.shape[1]:
        ids = torch.where(real.to(ids.device).bool(), ids, -1)
    positions = torch.where(ids >= 0, positions_in(ids, given), 0) + first
    return positions[:, ids.shape[1] - length :].expand(batch, -1)


def positions_in(ids: Tensor, given: Mapping[str, Any]) -> Tensor:
    """Returns where each token stands in its document, or on its path if the call was `given` segment_parents."""
    parents = given.get("segment_parents")
    return path_positions(ids, None if parents is None else parents.to(ids.device))


def restarted_positions(index: Tensor, given: Mapping[str, Any], name: str) -> Tensor:
    """Returns the positions with which a model's table `name` is to be read, in place of the model's own `index`."""
    ids: Any = given.get("segment_ids")
    if not _fits(ids, None, 0):
        return index
    ids = ids.to(index.device)
    if is_readable(ids) and not packed_rows(ids, None).any():
        return index
    if index.dim() not in (1, 2) or not _fits(ids, None if index.dim() == 1 or len(index) == 1 else len(index), 0):
        shape = "[length] or [batch, length]"
        refuse_if(packed_rows(ids, None), f"segment_ids need {name} to take positions {shape}")
        return index
    length, within = index.shape[-1], positions_in(ids, given)
    # The table may keep its first rows for another purpose. `index` then starts above the number of cached tokens.
    first = index[..., :1] - (ids.shape[1] - length)
    positions = within[:, ids.shape[1] - length :] + first
    counts_on = (index - index[..., :1] == torch.arange(length, device=index.device)).all(-1, keepdim=True)
    positions = torch.where(counts_on, positions, index)  # Any other positions are the caller's own.
    return positions[0] if index.dim() == 1 and positions.shape[0] == 1 else positions


def _fits(ids: Any, batch: int | None, length: int) -> bool:
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool or ids.dim() != 2:
        return False
    return (batch is None or ids.shape[0] == 1 or ids.shape[0] == batch) and ids.shape[1] >= length
