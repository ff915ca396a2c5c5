"""What may attend to what: hashable values that combine with `&`, `|` and `~`.

A mask holds no shape. When there are fewer or more queries than keys, the last query sits at the last key.
"""

from megattn.masks._bands import causal, chunked, prefix, window
from megattn.masks._base import Mask
from megattn.masks._block_mask import from_block_mask
from megattn.masks._blocks import blocks
from megattn.masks._heads import per_head
from megattn.masks._mods import from_mod

__all__ = ["Mask", "blocks", "causal", "chunked", "from_block_mask", "from_mod", "per_head", "prefix", "window"]
