"""The settings under `AttentionConfig.selector`. This module imports without torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from megattn.common.fields import Checked, Count, Natural, Positive

_OF_INDEXERS = {"head_size": 128, "loss_queries": 256, "loss_weight": 1.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "moba": {},
    "indexer": _OF_INDEXERS,
    "shared_indexer": _OF_INDEXERS | {"heads": 4},
}


@dataclass(frozen=True)
class Selector(Checked):
    """Says how each token chooses its blocks. A field that the kind lacks is None, and the others get defaults."""

    kind: Literal["moba", "indexer", "shared_indexer"]
    block_size: Count
    blocks: Count  # that a token sees, the local and first ones included
    local_blocks: Natural = 1  # the token's own block and those just before it, which it always sees
    first_blocks: Natural = 0  # at the start of its document, which it always sees too
    heads: Count | None = None
    head_size: Count | None = None
    loss_queries: Count | None = None  # The loss takes at most this many evenly spaced tokens of each row.
    loss_weight: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        defaults = _DEFAULTS[self.kind]
        for name in _DEFAULTS["shared_indexer"]:
            if (value := getattr(self, name)) is None:
                object.__setattr__(self, name, defaults.get(name))
            elif name not in defaults:
                raise ValueError(f"{name} is {value}, but the kind {self.kind} has no such setting: set it to null")
        if self.local_blocks + self.first_blocks > self.blocks:
            raise ValueError(
                f"local_blocks {self.local_blocks} and first_blocks {self.first_blocks} count among the {self.blocks} "
                "blocks: raise blocks"
            )
        if self.kind == "moba" and not self.local_blocks:
            raise ValueError("local_blocks is 0, but the mean of a token's own block holds later keys: use at least 1")

    @property
    def is_learned(self) -> bool:
        return self.kind != "moba"

    @property
    def keys(self) -> int:
        """The most keys that a token sees. Up to this length, it sees all of its document."""
        return self.blocks * self.block_size


def read_selector(given: Mapping[str, Any]) -> Selector:
    names = [field.name for field in dataclasses.fields(Selector)]
    if unknown := [key for key in given if key not in names]:
        raise ValueError(f"selector.{unknown[0]} is not a setting: use {', '.join(names)}")
    if missing := [name for name in names[:3] if name not in given]:
        raise ValueError(f"selector.{missing[0]} is missing: write {{kind: moba, block_size: 128, blocks: 16}}, say")
    try:
        return Selector(**given)
    except ValueError as error:
        raise ValueError(f"selector.{error}") from None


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
