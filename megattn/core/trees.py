"""Trees of segments, in which several continuations share one prefix. Shapes are static, and no value is read back.

A path is a segment together with its ancestors. Back ends see each tree as one document, under a mask that hides the
other branches and reads where each token stands on its path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.core.call import Call
from megattn.core.placement import Ids, placed, query_places, within_documents
from megattn.core.positions import positions_from_segments, ranks_among_keys
from megattn.core.settings import Settings
from megattn.core.tensor_checks import check_parents
from megattn.core.traced_call import with_mods
from megattn.formulas.graph import Captured
from megattn.formulas.tracing.grid import nan_unless
from megattn.masks import Mask, Rectangles, causal
from megattn.masks.bands import Causal
from megattn.masks.by_document import ancestors, counts_tokens
from megattn.masks.queries import bounds_of, distinct_heads, has_mods, is_causal, with_leaves
from megattn.masks.selection import has_selection


class Forest(NamedTuple):
    """Each tensor is int64 [B, N + 1], with an entry for each segment and a last one for padding."""

    roots: Tensor
    offsets: Tensor  # the tokens of the segment's ancestors
    numbers: Tensor  # in a depth-first walk
    stops: Tensor  # The segment and its descendants have the numbers from its own to before this.
    is_sound: Tensor | None  # None if the trees have been checked already

    def at(self, ids: Tensor) -> Forest:
        """Returns the entry of each token, [B, S]."""
        count = self.roots.shape[1] - 1
        own = _entries(ids.long().clamp(max=count - 1), count).expand(len(self.roots), -1)
        return Forest(*[x.gather(1, own) for x in self[:4]], self.is_sound)  # type: ignore[arg-type, call-arg, union-attr]


def forest_of(segment_ids: Tensor, parents: Tensor) -> Forest:
    """Raises for a faulty tree on the CPU. Elsewhere that would stall the device, and `is_sound` is False instead."""
    rows, length, count = max(len(segment_ids), len(parents)), segment_ids.shape[1], parents.shape[1]
    ids, given = segment_ids.long().expand(rows, -1), parents.long().expand(rows, -1)
    own, up = _entries(ids, count), F.pad(_entries(given, count), (0, 1), value=count)
    segments, index = torch.arange(count + 1, device=ids.device), torch.arange(length, device=ids.device).expand_as(own)
    zeros, is_real = torch.zeros_like(up), segments < count
    lengths = zeros.scatter_add(1, own, torch.ones_like(own)) * is_real
    starts = (zeros + length).scatter_reduce(1, own, index, "amin")
    ends = zeros.scatter_reduce(1, own, index + 1, "amax") * is_real

    hops: list[Tensor] = []  # Hop n leads 2 ** n generations up.
    farthest, sizes = up, zeros + 1
    while 1 << len(hops) < count:
        hops.append(farthest)
        sizes, farthest = sizes.scatter_add(1, farthest, sizes), farthest.gather(1, farthest)

    def along_paths(x: Tensor, join: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        for hop in hops:
            x = join(x, x.gather(1, hop))
        return x

    # Siblings are walked in the order of the row, which keeps the numbers within a tile close together.
    sizes, order = sizes * is_real, (up * (length + 1) + starts).sort(dim=1, stable=True).indices
    before = zeros.scatter(1, order, sizes.gather(1, order).cumsum(1)) - sizes
    skipped = before - (zeros + (1 << 62)).scatter_reduce(1, up, before, "amin").gather(1, up)
    numbers = torch.where(is_real, along_paths((1 + skipped) * is_real), count + 1)
    roots = torch.where(is_real, along_paths(segments * ((up == count) & is_real)), -1)

    is_early = (starts < along_paths(ends, torch.maximum).gather(1, up)) & is_real
    faults = ids >= count, (given < -1) | (given >= count), farthest != count, is_early
    is_sound = None
    if ids.is_cpu and type(ids) is type(given) is Tensor and not torch.compiler.is_compiling():
        _refuse(faults, ids, given)
    else:
        is_sound = ~torch.stack([fault.any() for fault in faults]).any()
    return Forest(roots, along_paths(lengths) - lengths, numbers, (numbers + sizes) * is_real, is_sound)


def _entries(ids: Tensor, count: int) -> Tensor:
    return torch.where((ids < 0) | (ids >= count), count, ids)


def _refuse(faults: tuple[Tensor, ...], ids: Tensor, parents: Tensor) -> None:
    count = parents.shape[1]
    for kind, fault in enumerate(faults):
        if not fault.any():
            continue
        row, at = fault.nonzero()[0].tolist()
        value = int((parents if kind else ids)[row, at])
        raise ValueError(
            (
                f"segment_ids[{row}, {at}] is {value}, but segment_parents has {count} columns: give it one for each "
                "id, with -1 for a segment that starts a document",
                f"segment_parents[{row}, {at}] is {value}: it must be a segment id below {count}, or -1 for a root",
                f"segment_parents[{row}, {at}] is {value}, which leads into a cycle: each path must end in a -1",
                f"segment_parents[{row}, {at}] is {value}, but segment {at} starts before an ancestor has ended: "
                "put each parent's tokens before its children's",
            )[kind]
        )


def path_positions(segment_ids: Tensor, segment_parents: Tensor | None = None) -> Tensor:
    """Returns how many tokens precede each one on its path from a root, as int64 [B, S]."""
    if segment_parents is None:
        return positions_from_segments(segment_ids)
    check_parents(segment_parents, segment_ids, 0)
    offsets = forest_of(segment_ids, segment_parents).at(segment_ids).offsets
    return offsets + positions_from_segments(segment_ids)


def on_paths(call: Call, score_mod: Any, q_offset: Any, ids: Ids, parents: Tensor) -> Call:
    """Returns the call as back ends take it. `ids` are its own in their natural order, and its mods are not traced."""
    (q_ids, k_ids), q, k_len = ids, call.q, call.k.shape[2]
    if not is_causal(mask := call.settings.mask) or has_selection(mask):
        _check_mask(call)
    assert mask is not None
    forest = forest_of(k_ids, parents)
    queries = keys = forest.at(k_ids)
    of_queries = of_keys = keys.offsets + positions_from_segments(k_ids)
    if q_offset is not None or q_ids is not k_ids:
        queries = forest.at(q_ids)
        of_queries = queries.offsets + ranks_among_keys(q_ids, k_ids, query_places(q, k_len, q_offset))
        of_queries = of_queries.clamp(0, k_len - 1)

    def moved(part: Mask | None, mod: Any = None) -> tuple[Any, Any]:
        return placed(part, mod, q, lambda b, i: of_queries[b, i], lambda b, j: of_keys[b, j], k_len)

    def along(part: Mask) -> Mask:
        """On a path, a key is earlier just if it is earlier in the row."""
        return part if counts_tokens(part) or (isinstance(part, Causal) and q_offset is None) else moved(part)[0]

    is_plain, mask = isinstance(mask, Causal), with_leaves(mask, along)
    mask = mask if is_plain or q_offset is not None else mask & causal()
    call = call.with_settings(mask=mask)
    if score_mod is not None or has_mods(mask):
        call = with_mods(call, moved(None, score_mod)[1])
    if counts_tokens(mask):
        call = within_documents(call, (queries.roots, keys.roots), (of_queries, of_keys))

    settings, operands = call.settings, call.operands
    assert settings.mask is not None
    added = queries.numbers[:, None, :, None], keys.numbers[:, None, None], keys.stops[:, None, None]
    kinds = *settings.captured, Captured("query"), Captured("key"), Captured("key")
    call = call.with_settings(mask=settings.mask & ancestors(len(operands.captured)), captured=kinds)

    def roots(own: Any, natural: Tensor, found: Forest) -> Tensor:
        """Returns each token's root, in the order in which the caller holds the tokens."""
        found = found if own is natural else forest.at(own.full_tensor() if hasattr(own, "full_tensor") else own)
        return found.roots.int()

    return call.with_operands(
        v=nan_unless(forest.is_sound, call.v),
        q_ids=roots(operands.q_ids, q_ids, queries),
        k_ids=roots(operands.k_ids, k_ids, keys),
        captured=(*operands.captured, *[x.int() for x in added]),
    )


@torch.compiler.disable(
    reason="with segment_parents, only a mask that holds causal() or a window is checked in a graph"
)
def _check_mask(call: Call) -> None:
    """A prefix is computed once for all of its paths, so it cannot see them."""
    if has_selection(mask := call.settings.mask):
        raise ValueError("selected blocks cannot follow the paths of segment_parents: repeat the prefixes instead")
    if mask is not None:
        traced = with_mods(Call(Settings(mask), call.operands), None).settings.mask
        assert traced is not None
        places = np.arange(call.k.shape[2] - 1)
        later = Rectangles(0, places, places, places + 1, places * 0 + len(places), 0)
        heads = distinct_heads(traced, range(call.q.shape[1]))
        if not any(bounds_of(traced, later._replace(head=head)).some.any() for head in heads):
            return
    raise ValueError(
        f"the mask {mask} may let a query see later keys, but with segment_parents a prefix is shared by paths that "
        "differ there: use masks.causal(), or add `& masks.causal()`"
    )
