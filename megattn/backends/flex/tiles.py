"""FlexAttention's lists of tiles: the mask's cached tables, narrowed on the device by the call's own values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.backends.custom_op import OpJob
from megattn.backends.flex.selection import touched
from megattn.core.call import Call
from megattn.core.narrowing import KEY_BLOCK, allowed_by_values, shared_documents, values_at
from megattn.core.operands import check_shapes
from megattn.core.schedule import Axis, schedule
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import KeyShard, Shard
from megattn.formulas.graph import Library
from megattn.formulas.tensors import torch_library
from megattn.masks.base import Mask
from megattn.masks.pairs import Bounds
from megattn.masks.queries import captured_by, distinct_heads, formulas_in, layouts_in, varies_by_head
from megattn.masks.selection import Parted, parted

TILE = KEY_BLOCK
LISTS = 8  # counts and indices, of partial and full tiles, by query tile and by key tile
_CACHE_SIZE = 128  # These entries hold device memory. A ring needs two for each of its ranks.


def tables(call: Call) -> list[Tensor]:
    """Returns the lists of tiles in the order that BlockMask takes them, and then the mask's block layouts."""
    if not torch.compiler.is_compiling():
        return _tables(call)
    names, tensors = call.operands.flatten()
    return list(_tables_op(serialize(OpJob(call.settings, names, "flex")), [x.detach() for x in tensors]))


def _tables(call: Call) -> list[Tensor]:
    mask, (_, heads, q_len, _) = call.settings.mask, call.q.shape
    cells, lists, layouts = _static(
        mask, call.settings.placed(call.q.shape), call.keys, heads, q_len, call.k.shape[2], call.q.device
    )
    if not _follows_values(call):
        return lists + layouts
    some, full = (x.expand(call.q.shape[0], -1, -1, -1) for x in cells)
    if mask is not None and captured_by(mask) and not _has_varying_modulus(mask):
        by_values = _allowed_by_values(call, mask)
        some, full = some & by_values.some, full | (some & by_values.all)
    if call.operands.q_ids is not None and call.operands.k_ids is not None:
        shared = _shared_documents(call.operands.q_ids, call.operands.k_ids)
        some, full = some & shared.some, full & shared.all
    if (parts := parted(mask)) is not None:
        some = some & _near_selection(call, parts)
        full = full & some
    return _lists(Bounds(some, full), q_len, call.k.shape[2]) + layouts


def _follows_values(call: Call) -> bool:
    operands = call.operands
    return operands.q_ids is not None or operands.selection is not None or bool(captured_by(call.settings.mask))


def _near_selection(call: Call, parts: Parted) -> Tensor:
    """Returns the tiles that hold a selected key, or a pair that the mask allows whatever is selected."""
    (_, heads, q_len, _), k_len = call.q.shape, call.k.shape[2]
    live = touched(call.operands.selection, parts.chosen, k_len, TILE)
    live = live.repeat_interleave(heads // live.shape[1], 1) if live.shape[1] > 1 else live
    if parts.beside is None:
        return live
    shard = call.settings.placed(call.q.shape)
    return live | _static(parts.beside, shard, call.keys, heads, q_len, k_len, call.q.device)[0].some  # type: ignore[no-any-return]


@functools.lru_cache(_CACHE_SIZE)
def _static(
    mask: Mask | None, shard: Shard, keys: KeyShard, heads: int, q_len: int, k_len: int, device: torch.device
) -> tuple[Bounds, list[Tensor], list[Tensor]]:
    """Returns what the mask alone decides: its tiles as booleans [1, H or 1, query tiles, key tiles], their lists, and
    its block layouts.
    """
    axes = [
        Axis((range(first, first + n),), TILE) for first, n in ((shard.first_query, q_len), (keys.first_key, k_len))
    ]
    own = distinct_heads(mask, range(shard.first_head, shard.first_head + heads))
    by_head = [
        schedule(mask, *axes, keys.k_len - shard.q_len, range(head, head + 1)).grid(_count(k_len)) for head in own
    ]
    grid = np.stack(by_head, axis=1)[:, None]
    with torch.inference_mode(False):  # a later call may save these for its backward pass
        cells = Bounds(*(torch.as_tensor(x, device=device) for x in grid))
        layouts = [torch.as_tensor(each.table, device=device) for each in layouts_in(mask)]
        return cells, _lists(cells, q_len, k_len), layouts


def _lists(cells: Bounds, q_len: int, k_len: int) -> list[Tensor]:
    """Turns boolean tiles into BlockMask's lists. As in create_block_mask, a tile that reaches past the last query or
    key is never full.
    """
    full = cells.all.expand_as(cells.some).clone()
    if q_len % TILE:
        full[:, :, -1] = False
    if k_len % TILE:
        full[..., -1] = False
    partial, lists = cells.some & ~full, []
    for hits in (partial, full, partial.mT, full.mT):
        flags = hits.to(torch.int32, memory_format=torch.contiguous_format)
        lists += [flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()]
    return lists


def _shared_documents(q_ids: Tensor, k_ids: Tensor) -> Bounds:
    q_ids, k_ids = (F.pad(ids, (0, -ids.shape[1] % TILE), value=-1)[:, None] for ids in (q_ids, k_ids))
    return Bounds(*(x[:, None] for x in shared_documents(q_ids, k_ids, TILE, torch)))


def _has_varying_modulus(mask: Mask) -> bool:
    """Says whether a mask_mod takes a remainder by a value that varies. Bounding it may divide by 0, which torch
    refuses.
    """
    formulas = [formula.nodes for formula in formulas_in(mask)]
    return any(node.op == "mod" and nodes[node.args[1]].op != "constant" for nodes in formulas for node in nodes)


def _allowed_by_values(call: Call, mask: Mask) -> Bounds:
    """Returns the bounds that the captured inputs give, as [B, 1, query tiles, key tiles]."""
    (batch, _, q_len, _), k_len, device = call.q.shape, call.k.shape[2], call.q.device
    shard = call.settings.placed(call.q.shape)
    queries, keys = (
        first + torch.arange(_count(length) * TILE, device=device).clamp(max=length - 1).view(-1, TILE)
        for first, length in ((shard.first_query, q_len), (call.keys.first_key, k_len))
    )
    captured = [(x.detach(), kind) for x, kind in zip(call.operands.captured, call.settings.captured, strict=True)]
    indices = shard.first_row + torch.arange(batch, device=device), queries, keys
    values = values_at(captured, queries, keys, call.keys.k_len)
    found = allowed_by_values(mask, indices, call.keys.k_len - shard.q_len, values, _for_intervals(device))
    return Bounds(*(x[:, None] for x in found))


class _TorchWithNumbers:
    """torch, with a `maximum` that takes a Python number too, as numpy's does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def maximum(x: Tensor, y: Tensor | int) -> Tensor:
        return torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp(min=y)


def _for_intervals(device: torch.device) -> Library:
    """Returns torch as interval arithmetic needs it.

    A range may be given by Python numbers, and may end at a divisor of 0. numpy allows both, and torch does not.
    """
    plain = torch_library(device, torch.float32)
    return plain._replace(
        module=_TorchWithNumbers(),
        cast=lambda x, kind: plain.cast(x, kind) if isinstance(x, Tensor) else plain.constant(x, kind),
        special={**plain.special, "floordiv": lambda x, y: x // y.clamp(min=1)},
    )


def _count(length: int) -> int:
    return (length + TILE - 1) // TILE


@torch.library.custom_op("megattn::flex_tables", mutates_args=(), schema="(str job, Tensor[] operands) -> Tensor[]")
def _tables_op(job: str, operands: list[Tensor]) -> list[Tensor]:
    """Hides the host's planning from torch.compile. Compiled code may overwrite the results, so it gets copies."""
    check_shapes(
        operands[0].shape, operands[1].shape, operands[2].shape
    )  # the lengths may have been symbolic until now
    return [x.clone() for x in _tables(deserialize(job).call(operands))]


@_tables_op.register_fake
def _table_shapes(job: str, operands: list[Tensor]) -> list[Tensor]:
    call = deserialize(job).call(operands)
    mask, q, k = call.settings.mask, call.q, call.k
    rows = q.shape[0] if _follows_values(call) else 1
    heads = q.shape[1] if varies_by_head(mask) else 1
    by_query = rows, heads, _count(q.shape[2]), _count(k.shape[2])
    by_key = rows, heads, by_query[3], by_query[2]
    shapes = [part for shape in (by_query, by_query, by_key, by_key) for part in (shape[:3], shape)]
    layouts = [q.new_empty(each.table.shape, dtype=torch.bool) for each in layouts_in(mask)]
    return [q.new_empty(shape, dtype=torch.int32) for shape in shapes] + layouts
