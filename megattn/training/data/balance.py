"""Orders a step's rows so that the devices which work at the same time get equally much attention to compute.

Attention skips the pairs between documents, so a row of long documents takes longer, and every device waits for it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def attention_cost(lengths: np.ndarray, reaches: Sequence[float]) -> float:
    """Returns the pairs in a row of these documents, summed over causal layers that look back `reaches` keys."""
    seen = np.minimum(lengths, np.array(reaches)[:, None] + 1.0)  # by each document's last token, in each layer
    return float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())


def balanced_order(costs: Sequence[float], parts: int, shards: int) -> np.ndarray:
    """Returns the rows' numbers as [parts, rows in a part]. Each shard takes an equal, consecutive share of a part.

    Rows of like cost go into one part. There they are dealt out back and forth, so that the shard with the dearest row
    of one round gets the cheapest of the next.
    """
    rounds = np.argsort(-np.asarray(costs), kind="stable").reshape(parts, -1, shards)
    rounds[:, 1::2] = rounds[:, 1::2, ::-1].copy()
    return rounds.transpose(0, 2, 1).reshape(parts, -1)
