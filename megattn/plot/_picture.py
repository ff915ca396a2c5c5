"""Draws the visible pairs and the tiles that `_survey` finds for a mask."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megattn import masks
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import split_segment_ids
from megattn.masks.base import whole_number
from megattn.plot._survey import FULL, PARTIAL, survey

_COLOURS = {"skipped": "#ffffff", "partial, hidden": "#fbe3b0", "partial, visible": "#e69f00", "full": "#1f6fb5"}
_LONGEST = 1 << 20


def plot_mask(
    mask: masks.Mask | None,
    q_len: int,
    k_len: int | None = None,
    *,
    segment_ids: Any = None,
    row: int = 0,
    head: int = 0,
    tile: int = 256,
    axes: Axes | None = None,
) -> Figure:
    """Draws the visible pairs of one batch row and head, and shows which tiles are full, partial or skipped.

    Args:
        segment_ids: The document of each token, in the form that `attention` takes.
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
    ids = None if segment_ids is None else _row_of_ids(segment_ids, row, q_len, k_len)
    found = survey(masks.prefix(k_len) if mask is None else mask, (q_len, k_len), ids, row, head, tile)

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
