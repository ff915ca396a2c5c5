"""FlexAttention's lists of tiles: the mask's cached tables, narrowed on the device by the call's own values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.core.call import Call
from megattn.core.schedule import Axis, schedule
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Shard
from megattn.formulas.graph import Library
from megattn.formulas.intervals import Interval
from megattn.formulas.tensors import torch_library
from megattn.masks.base import Bounds, Mask, Rectangles
from megattn.masks.block_layout import layouts_in
from megattn.masks.mask_mod import Traced, captured_by

TILE = 128
LISTS = 8  # counts and indices, of partial and full tiles, by query tile and by key tile
_CACHE_SIZE = 32  # these entries hold device memory


def tables(call: Call) -> list[Tensor]:
    """The lists in the order that BlockMask takes them, then the layouts of the mask's blocks."""
    if torch.compiler.is_compiling():
        return list(
            _tables_op(serialize(call.settings), call.q.detach(), call.k.detach(), call.q_ids, call.k_ids, _fixed(call))
        )
    return _tables(call)


def _fixed(call: Call) -> list[Tensor]:
    return [x.detach() for x in call.captured]


def _tables(call: Call) -> list[Tensor]:
    mask, (_, heads, q_len, _) = call.settings.mask, call.q.shape
    cells, lists, layouts = _static(
        mask, call.settings.placed(call.q.shape), heads, q_len, call.k.shape[2], call.q.device
    )
    if call.q_ids is None and not captured_by(mask):
        return lists + layouts
    some, full = (x.expand(call.q.shape[0], -1, -1, -1) for x in cells)
    if mask is not None and captured_by(mask) and not _has_varying_modulus(mask):
        by_values = _allowed_by_values(call, mask)
        some, full = some & by_values.some, full | (some & by_values.all)
    if call.q_ids is not None and call.k_ids is not None:
        shared = _shared_documents(call.q_ids, call.k_ids)
        some, full = some & shared.some, full & shared.all
    return _lists(Bounds(some, full), q_len, call.k.shape[2]) + layouts


@functools.lru_cache(_CACHE_SIZE)
def _static(
    mask: Mask | None, shard: Shard, heads: int, q_len: int, k_len: int, device: torch.device
) -> tuple[Bounds, list[Tensor], list[Tensor]]:
    """The tiles as booleans [1, H or 1, query tiles, key tiles], their lists, and the layouts."""
    axes = Axis((range(shard.first_query, shard.first_query + q_len),), TILE), Axis.whole(k_len, TILE)
    own = range(shard.first_head, shard.first_head + heads) if mask is not None and mask._varies_by_head() else range(1)
    grid = np.zeros((2, 1, len(own), _count(q_len), _count(k_len)), bool)
    for place, head in enumerate(own):
        offsets, runs = schedule(mask, *axes, k_len - shard.q_len, range(head, head + 1))
        rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        for row, (start, stop, full_start, full_stop) in zip(rows, runs, strict=True):
            grid[0, 0, place, row, start:stop] = grid[1, 0, place, row, full_start:full_stop] = True
    with torch.inference_mode(False):  # a later call may save these for its backward pass
        cells = Bounds(*(torch.as_tensor(x, device=device) for x in grid))
        layouts = [torch.as_tensor(each.table, device=device) for each in layouts_in(mask)]
        return cells, _lists(cells, q_len, k_len), layouts


def _lists(cells: Bounds, q_len: int, k_len: int) -> list[Tensor]:
    """As in create_block_mask, a tile that reaches past the last query or key is never full."""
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
    """[B, 1, query tiles, key tiles]. Some pairs share a document only if the two spans of ids overlap."""
    q_low, q_high, q_uniform = (x[:, None, :, None] for x in _id_spans(q_ids))
    k_low, k_high, k_uniform = (x[:, None, None] for x in _id_spans(k_ids))
    some = (q_low <= k_high) & (k_low <= q_high)
    return Bounds(some, some & q_uniform & k_uniform)


def _id_spans(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per tile: the least and the greatest id that is no padding, and whether it holds that one alone."""
    tiles = F.pad(ids, (0, -ids.shape[1] % TILE), value=-1).unflatten(1, (-1, TILE))
    high = tiles.amax(-1)
    return tiles.masked_fill(tiles < 0, torch.iinfo(ids.dtype).max).amin(-1), high, tiles.amin(-1) == high


def _has_varying_modulus(mask: Mask) -> bool:
    """Bounding such a remainder may divide by 0, which torch refuses."""
    formulas = [part.formula.nodes for part in mask._walk() if isinstance(part, Traced)]
    return any(node.op == "mod" and nodes[node.args[1]].op != "constant" for nodes in formulas for node in nodes)


def _allowed_by_values(call: Call, mask: Mask) -> Bounds:
    """[B, 1, query tiles, key tiles], from the range of each captured input in each tile, over all heads."""
    (batch, _, q_len, _), k_len, device = call.q.shape, call.k.shape[2], call.q.device
    shard = call.settings.placed(call.q.shape)
    queries, keys = (
        first + torch.arange(_count(length) * TILE, device=device).clamp(max=length - 1).view(-1, TILE)
        for first, length in ((shard.first_query, q_len), (0, k_len))
    )

    def span(place: int) -> Interval | None:
        if call.settings.captured[place].along == "diagonal":
            return None
        x = call.captured[place].detach()
        x = x[:, :, queries] if x.shape[2] > 1 else x[:, :, None]
        x = x[..., keys] if x.shape[4] > 1 else x[..., None]
        return Interval(x.amin((1, 3, 5)), x.amax((1, 3, 5)))

    rows = shard.first_row + torch.arange(batch, device=device)[:, None, None]
    edges = queries[:, :1], queries[:, -1:], keys[:, 0], keys[:, -1]
    found = mask.bounds(Rectangles(None, *edges, k_len - shard.q_len, rows, _for_intervals(device), span))
    return Bounds(*(x.expand(batch, len(queries), len(keys))[:, None] for x in found))


class _TorchWithNumbers:
    """torch, with a `maximum` that takes a Python number too, as numpy's does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def maximum(x: Tensor, y: Tensor | int) -> Tensor:
        return torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp(min=y)


def _for_intervals(device: torch.device) -> Library:
    """A range may be given by Python numbers, and may end at a divisor of 0, which numpy allows and torch does not."""
    plain = torch_library(device, torch.float32)
    return plain._replace(
        module=_TorchWithNumbers(),
        cast=lambda x, kind: plain.cast(x, kind) if isinstance(x, Tensor) else plain.constant(x, kind),
        special={**plain.special, "floordiv": lambda x, y: x // y.clamp(min=1)},
    )


def _count(length: int) -> int:
    return (length + TILE - 1) // TILE


@torch.library.custom_op(
    "megattn::flex_tables",
    mutates_args=(),
    schema="(str spec, Tensor q, Tensor k, Tensor? q_ids, Tensor? k_ids, Tensor[] captured) -> Tensor[]",
)
def _tables_op(settings: str, q: Tensor, k: Tensor, q_ids: Any, k_ids: Any, captured: list[Tensor]) -> list[Tensor]:
    """Hides the host's planning from torch.compile, which may overwrite the results, and so gets copies."""
    return [x.clone() for x in _tables(Call(q, k, k, deserialize(settings), q_ids, k_ids, captured=tuple(captured)))]


@_tables_op.register_fake
def _table_shapes(settings: str, q: Tensor, k: Tensor, q_ids: Any, *_: Any) -> list[Tensor]:
    mask = deserialize(settings).mask
    rows = q.shape[0] if q_ids is not None or captured_by(mask) else 1
    heads = q.shape[1] if mask is not None and mask._varies_by_head() else 1
    by_query = rows, heads, _count(q.shape[2]), _count(k.shape[2])
    by_key = rows, heads, by_query[3], by_query[2]
    shapes = [part for shape in (by_query, by_query, by_key, by_key) for part in (shape[:3], shape)]
    layouts = [q.new_empty(each.table.shape, dtype=torch.bool) for each in layouts_in(mask)]
    return [q.new_empty(shape, dtype=torch.int32) for shape in shapes] + layouts
