"""The tile sizes of the Pallas kernel, for a user who wants to override the automatic choice."""

from __future__ import annotations

from dataclasses import dataclass

_LARGEST = 4096
# What the kernels do for speed alone, and the TPU compiler has never seen. `Settings.without` turns each one off.
TUNED_PATHS = (
    "tails",
    "partial masks",
    "rows of ones",
    "turned sums",
    "folding",
    "clearing",
    "gathering",
    "native exp2",
    "several ranges",
)


@dataclass(frozen=True)
class Tiles:
    """How one pass of the kernel cuts its work.

    Attributes:
        query: Queries in a tile, a multiple of 128.
        key: The most keys that the kernel takes at a time, a multiple of 128. Shorter ranges take smaller slices.
        heads: Query heads that share a tile. It must divide the heads of a KV group, or be a number of whole groups.
    """

    query: int
    key: int
    heads: int

    def __post_init__(self) -> None:
        for name, unit in (("query", 128), ("key", 128), ("heads", 1)):
            size = getattr(self, name)
            if type(size) is not int or not 0 < size <= _LARGEST or size % unit:
                raise ValueError(f"Tiles.{name} must be a multiple of {unit} from {unit} to {_LARGEST}, got {size!r}")


@dataclass(frozen=True)
class Tiling:
    """The tiles of each pass. A pass that is None is tiled automatically."""

    forward: Tiles | None = None
    backward: Tiles | None = None

    def __post_init__(self) -> None:
        for name, tiles in (("forward", self.forward), ("backward", self.backward)):
            if tiles is not None and not isinstance(tiles, Tiles):
                raise TypeError(f"Tiling.{name} must be a megattn.Tiles or None, got {tiles!r}")


def head_counts(heads: int, kv_heads: int) -> list[int]:
    """Returns the numbers of query heads that can share a tile: a part of one KV group, or whole groups."""
    group = heads // kv_heads
    return [n for n in range(1, heads + 1) if heads % n == 0 and (group % n == 0 or n % group == 0)]
