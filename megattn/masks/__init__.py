"""Masks say which keys each query may see. They are hashable values that combine with `&`, `|` and `~`.

A mask holds no shape. When there are fewer or more queries than keys, the last query sits at the last key.
"""

from megattn.masks.bands import causal, chunked, prefix, window
from megattn.masks.base import Mask
from megattn.masks.block_layout import blocks
from megattn.masks.flex_block_mask import from_block_mask
from megattn.masks.heads import per_head
from megattn.masks.mask_mod import from_mod
from megattn.masks.pairs import Bounds, Pairs, Rectangles
from megattn.masks.selection import selected

__all__ = [
    "Bounds",
    "Mask",
    "Pairs",
    "Rectangles",
    "blocks",
    "causal",
    "chunked",
    "from_block_mask",
    "from_mod",
    "per_head",
    "prefix",
    "selected",
    "window",
]
