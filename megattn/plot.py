"""Pictures: which pairs are visible and what the kernel does with each tile, and recorded attention weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megattn import masks
from megattn.core.narrowing import KEY_BLOCK, MOST_RANGES, allowed_by_values, key_ranges, shared_documents, values_at
from megattn.core.operands import split_segment_ids
from megattn.core.schedule import Axis, schedule
from megattn.formulas.graph import NUMPY
from megattn.masks.base import Mask, OnHost, on_host, whole_number
from megattn.masks.by_document import array_ranks, by_document, counts_tokens, has_gaps
from megattn.masks.heads import PerHead
from megattn.masks.queries import captured_by, parts

SKIPPED, PARTIAL, FULL = range(3)
_MOST_POINTS = 1024  # along each side
_COLOURS = {"skipped": "#ffffff", "partial, hidden": "#fbe3b0", "partial, visible": "#e69f00", "full": "#1f6fb5"}
_LONGEST = 1 << 20


class Survey(NamedTuple):
    tiles: np.ndarray  # [query tiles, key blocks] of SKIPPED, PARTIAL and FULL
    queries: np.ndarray  # all of them, or a sample
    keys: np.ndarray
    visible: np.ndarray  # [queries, keys]


def survey(hosted: OnHost, ids: tuple[np.ndarray, np.ndarray] | None, tile: int) -> Survey:
    row, head, q_len, k_len = hosted.row, hosted.head, hosted.q_len, hosted.k_len
    if ids is not None and counts_tokens(hosted.mask):
        q_ids, k_ids = (x[None] for x in ids)
        ranks = array_ranks(q_ids[:, None], k_ids[:, None], np)
        mask, added = by_document(hosted.mask, q_ids, k_ids, ranks, len(hosted.captured))
        hosted = hosted._replace(mask=mask, captured=hosted.captured + added)
    queries, keys = (np.arange(n + -n % size).clip(max=n - 1) for n, size in ((q_len, tile), (k_len, KEY_BLOCK)))
    axes = Axis.whole(q_len, tile), Axis.whole(k_len, KEY_BLOCK)
    key_blocks = np.arange(len(keys) // KEY_BLOCK)
    live, full = schedule(hosted.mask, *axes, k_len - q_len, range(head, head + 1)).grid(len(key_blocks))

    narrowed, count = [], 1
    if ids is not None:
        narrowed.append(shared_documents(ids[0][None, None, queries], ids[1][None, None, keys], tile, np))
    if captured_by(hosted.mask):
        indices = np.array([row]), queries.reshape(-1, tile), keys.reshape(-1, KEY_BLOCK)
        values = values_at(hosted.captured, queries, keys, k_len)
        narrowed.append(allowed_by_values(hosted.mask, indices, k_len - q_len, values, NUMPY))
        full, count = (
            live,
            MOST_RANGES if has_gaps(hosted.mask) else 1,
        )  # The captured values alone then say which tiles are full.
    if narrowed:
        start, stop, full_start, full_stop = key_ranges(narrowed, count)[:, 0, :, :, None]
        live = live & ((start <= key_blocks) & (key_blocks < stop)).any(1)
        full = full & ((full_start <= key_blocks) & (key_blocks < full_stop)).any(1)
    tiles = np.select([live & full, live], [np.int8(FULL), np.int8(PARTIAL)], np.int8(SKIPPED))

    queries, keys = _sample(q_len, 0), _sample(k_len, 1)
    visible = hosted.allows(queries, keys)
    if ids is not None:
        visible &= (ids[0][queries, None] == ids[1][keys]) & (ids[1][keys] >= 0)
    return Survey(tiles, queries, keys, visible)


def _sample(length: int, seed: int) -> np.ndarray:
    """Returns one token from each equal stretch. They are drawn at random, so that no stride in the mask can hide."""
    edges = np.linspace(0, length, min(length, _MOST_POINTS) + 1).round().astype(int)
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])


def plot_mask(
    mask: masks.Mask | None,
    q_len: int,
    k_len: int | None = None,
    *,
    segment_ids: Any = None,
    segment_parents: Any = None,
    row: int = 0,
    head: int = 0,
    tile: int = 256,
    axes: Axes | None = None,
) -> Figure:
    """Draws the visible pairs of one batch row and head, and shows which tiles are full, partial or skipped.

    Args:
        segment_ids: The document of each token, in the form that `attention` takes.
        segment_parents: The segment that each one continues, likewise.
        tile: The number of queries in a tile. Along the keys, the kernel always plans in key blocks of 128.
        axes: The axes to draw on. The default is a new figure, which you can write with `.savefig(path)`.
    """
    q_len, tile = whole_number("q_len", q_len, 1), whole_number("tile", tile, 1)
    k_len = q_len if k_len is None else whole_number("k_len", k_len, 1)
    row, head = whole_number("row", row, 0), whole_number("head", head, 0)
    if max(q_len, k_len) > _LONGEST:
        raise ValueError(f"a picture shows at most {_LONGEST} tokens, got {max(q_len, k_len)}")
    if mask is not None and not isinstance(mask, masks.Mask):
        raise TypeError(f"mask must come from megattn.masks, got {type(mask).__name__}")
    ids, lengths = None if segment_ids is None else _row_of_ids(segment_ids, row, q_len, k_len), (q_len, k_len)
    if segment_parents is None:
        hosted = on_host(masks.prefix(k_len) if mask is None else mask, row, head, *lengths)
    else:
        hosted, ids = _tree_on_host(mask, segment_ids, segment_parents, row, head, lengths)
    found = survey(hosted, ids, tile)

    kinds = found.tiles[found.queries[:, None] // tile, found.keys // KEY_BLOCK]
    shades = np.select([kinds == FULL, found.visible, kinds == PARTIAL], [3, 2, 1])
    axes = axes or Figure(figsize=(5, 5.6), layout="constrained").subplots()
    axes.imshow(np.array(list(map(to_rgb, _COLOURS.values())))[shades], extent=(0, k_len, q_len, 0), aspect="auto")
    skipped, partial, full = np.bincount(found.tiles.ravel(), minlength=3)
    about = "" if found.visible.shape == (q_len, k_len) else "about "
    axes.set_title(
        f"{'no mask' if mask is None else mask!s:.60}: {about}{found.visible.mean():.1%} of pairs\n"
        f"{full} full, {partial} partial and {skipped} skipped tiles of {tile} x {KEY_BLOCK}",
        fontsize=10,
    )
    axes.set(xlabel="key", ylabel="query")
    patches = [Patch(facecolor=colour, edgecolor="0.6", label=name) for name, colour in _COLOURS.items()]
    axes.legend(handles=patches, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.11), frameon=False, fontsize=8)
    figure: Any = axes.figure
    return figure


def plot_weights(weights: Any, tokens: Sequence[str] | None = None, *, row: int = 0) -> Figure:
    """Draws each head's weights for one batch row, on one scale from 0 to 1.

    Args:
        weights: [B, H, Sq, Sk], as `record` gives them.
        tokens: A label for each key. The queries get the last ones.
    """
    if len(getattr(weights, "shape", ())) != 4:
        raise ValueError("weights must be [batch, heads, queries, keys]: get them by record(model, weights=True)")
    rows, heads, q_len, k_len = weights.shape
    if whole_number("row", row, 0) >= rows:
        raise ValueError(f"row is {row}, but weights has {rows} rows")
    if tokens is not None and not q_len <= len(tokens) == k_len:
        raise ValueError(f"tokens has {len(tokens)} labels for {q_len} queries and {k_len} keys: give one for each key")
    columns, side = math.ceil(heads**0.5), 2.5 if tokens is None else min(max(2.5, k_len / 7), 8)
    figure = Figure(figsize=(side * columns + 1, side * -(-heads // columns)), layout="constrained")
    for head, values in enumerate(weights[row].detach().float().cpu().numpy()):
        axes = figure.add_subplot(-(-heads // columns), columns, head + 1, title=f"head {head}")
        image = axes.imshow(values, cmap="Blues", norm=PowerNorm(0.5, 0, 1), aspect="auto")
        if tokens is not None:
            axes.set_xticks(range(k_len), tokens, rotation=90, fontsize=7, parse_math=False)
            axes.set_yticks(range(q_len), tokens[k_len - q_len :], fontsize=7, parse_math=False)
    figure.colorbar(image, ax=figure.axes, label="weight", shrink=0.6)
    figure.supxlabel("key")
    figure.supylabel("query")
    return figure


def _tree_on_host(
    mask: Mask | None, segment_ids: Any, parents: Any, row: int, head: int, lengths: tuple[int, int]
) -> tuple[OnHost, tuple[np.ndarray, np.ndarray]]:
    """Returns the mask and the ids that back ends would get."""
    import torch

    from megattn.core.call import Call
    from megattn.core.settings import Settings
    from megattn.core.tensor_checks import checked_operands
    from megattn.core.trees import on_paths

    def tensor(x: Any) -> Any:
        return tuple(map(tensor, x)) if isinstance(x, tuple | list) else x if x is None else torch.tensor(x.tolist())

    segment_ids, parents = tensor(segment_ids), tensor(parents) if hasattr(parents, "tolist") else parents
    rows = max(row + 1, *(len(x) for x in (parents, *[segment_ids] * torch.is_tensor(segment_ids))))
    heads = max([head + 1, *(len(part.masks) for part in parts(mask) if isinstance(part, PerHead))])
    q, k = (torch.zeros(()).expand(rows, heads, length, 1) for length in lengths)
    given = checked_operands(q, k, k, segment_ids, None, parents)
    call = on_paths(Call(Settings(mask), given), None, None, (given.q_ids, given.k_ids), parents)
    assert call.settings.mask is not None
    values = [x[row % len(x), head % x.shape[1]][None, None].numpy() for x in call.operands.captured]
    hosted = OnHost(call.settings.mask, list(zip(values, call.settings.captured, strict=True)), row, head, *lengths)
    return hosted, _row_of_ids((call.operands.q_ids, call.operands.k_ids), row, *lengths)


def _row_of_ids(segment_ids: Any, row: int, q_len: int, k_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the query ids and key ids of one batch row, renumbered as int32 in a way that keeps their order.

    Padding becomes -1 among the queries and -2 among the keys, so that padding never matches padding.
    """
    first = segment_ids[0] if isinstance(segment_ids, tuple | list) and segment_ids else segment_ids
    rows = (getattr(first, "shape", None) or (1,))[0]
    pair = split_segment_ids(segment_ids, (rows, 1, q_len), (1, 1, k_len))
    if 1 < rows <= row:
        raise ValueError(f"row is {row}, but segment_ids has {rows} rows")
    both = np.concatenate([np.asarray(ids[min(row, len(ids) - 1)].tolist()) for ids in pair])
    ranks = np.where(both < 0, -1, np.unique(both, return_inverse=True)[1]).astype(np.int32)
    return ranks[:q_len], np.where(ranks[q_len:] < 0, -2, ranks[q_len:])
