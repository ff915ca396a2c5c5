"""Random choices that obey a selector's settings, for pictures and benchmarks that have no model to ask."""

from __future__ import annotations

import numpy as np

from megattn.layers.selectors.settings import Selector


def random_blocks(positions: np.ndarray, selector: Selector, rng: np.random.Generator) -> np.ndarray:
    """Returns int32 [..., blocks] for tokens at these positions, in which -1 fills up an early token's row.

    Besides its first and its local blocks, a token draws one from each equal stretch of the others.
    """
    own, first = (positions[..., None] // selector.block_size).astype(np.int32), selector.first_blocks
    earlier, drawn = own + 1 - selector.local_blocks, selector.blocks - selector.local_blocks - first
    edges = first + np.maximum(earlier - first, 0).astype(np.int64) * np.arange(drawn + 1) // max(drawn, 1)
    low, high, opening = edges[..., :-1], edges[..., 1:], np.arange(first, dtype=np.int32)
    far = np.where(low < high, rng.integers(low, np.maximum(high, low + 1), dtype=np.int32), -1)
    local = np.maximum(own - np.arange(selector.local_blocks, dtype=np.int32), -1)
    return np.concatenate([np.where(opening < earlier, opening, -1), far, local], -1)
