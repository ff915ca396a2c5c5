"""Decides which sizes of key slice a kernel has code for, and which key blocks of each need no mask.

Each size is another unrolled copy of the loop's body, so a kernel gets only those that its runs can use.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megattn.core.narrowing import KEY_BLOCK
from megattn.pallas.plan.kernel_config import KernelConfig

_COMMON = 0.75  # the share of the runs that a single size of tail must serve


class Slicing(NamedTuple):
    """A run is covered by its tail, then by slices of the largest size, and then by at most one of each smaller size.

    The first smaller size repeats if it is below half of the largest. Only a tile's last range of keys has a tail.
    Sizes count key blocks. Each size maps to the blocks of such a slice that are full in every run.
    """

    tails: dict[int, range]
    largest: int
    has_masked: bool  # whether the largest size has a copy with the mask
    has_unmasked: bool
    smaller: dict[int, range]

    @property
    def unrolled(self) -> int:
        """The key blocks in all the copies together."""
        return sum(self.tails) + (self.has_masked + self.has_unmasked) * self.largest + sum(self.smaller)

    def repeats(self, size: int) -> bool:
        return size == max(self.smaller) and 2 * size < self.largest

    @property
    def has_partial_masks(self) -> bool:
        return any(0 < len(full) < size for size, full in (*self.tails.items(), *self.smaller.items()))


def choose_slicing(
    config: KernelConfig, runs: np.ndarray, is_narrowed: bool, one_run_each: bool, is_parted: bool = False
) -> Slicing:
    """`runs` holds every static run. The device may shorten them if `is_narrowed`, and cut them if `is_parted`."""
    start, stop, full_start, full_stop = runs[runs[:, 1] > runs[:, 0]].T
    lengths, full = stop - start, np.stack([full_start - start, full_stop - start])
    widest_full = None
    if is_narrowed or config.streams:  # A run can then have any length, and is known to be full only if all are.
        all_full = not is_narrowed and ((full_start <= start) & (full_stop >= stop)).all()
        lengths, widest_full = np.arange(1, lengths.max(initial=0) + 1), int(np.diff(full, axis=0).max(initial=0))
        full = np.stack([np.zeros_like(lengths), lengths * all_full])

    without_tails = _slicing(config, lengths, full, np.zeros_like(lengths), widest_full)
    if not (config.longest_tail and one_run_each and len(lengths)):
        return without_tails
    every = (lengths - 1) % (config.longest_tail // KEY_BLOCK) + 1
    is_commonest = every == np.bincount(every).argmax()
    choices = [every, every * is_commonest] if is_commonest.mean() >= _COMMON else [every]
    options = [min((_slicing(config, lengths, full, x, widest_full) for x in choices), key=lambda x: x.unrolled)]
    if is_parted:  # The other ranges may have any length, and get as many of the smaller sizes as there is room for.
        sizes, both = list(without_tails.smaller.items()), without_tails._replace(tails=options[0].tails)
        options = [both._replace(smaller=dict(sizes[first:])) for first in range(max(len(sizes), 1))]
    squares = config.heads * config.block_q // KEY_BLOCK
    return next((x for x in options if x.unrolled * squares <= config.most_squares), without_tails)


def _slicing(
    config: KernelConfig, lengths: np.ndarray, full: np.ndarray, tails: np.ndarray, widest_full: int | None
) -> Slicing:
    """Follows each run through its slices. `full` is [2, runs], and counts from each run's start."""

    def always_full(size: int, firsts: np.ndarray, used: np.ndarray) -> range:
        start, stop = (full - firsts)[:, used]
        blocks = range(max(int(start.max()), 0), min(int(stop.min()), size))
        return blocks if config.partial_masks or len(blocks) == size else range(0)

    rest, (largest, *halves) = lengths - tails, (size // KEY_BLOCK for size in config.block_kv_sizes)
    by_tail = {size: always_full(size, rest, tails == size) for size in np.unique(tails[tails > 0]).tolist()}

    covered = rest - rest % largest
    has_masked = ((covered > 0) & ((full[0] > 0) | (full[1] < covered))).any()
    if widest_full is None:
        has_unmasked = (full[0] + -full[0] % largest + largest <= np.minimum(full[1], covered)).any()
    else:
        has_unmasked = covered.any() and widest_full >= largest

    smaller = {}
    for size in halves:
        if (fits := covered + size <= rest).any():
            smaller[size] = always_full(size, covered, fits)
            covered = covered + size * fits
    return Slicing(by_tail, largest, bool(has_masked), bool(has_unmasked), smaller)
