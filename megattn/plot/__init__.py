"""Draws a mask, and the tiles that the kernel visits for it."""

from megattn.common.old_paths import old_paths
from megattn.plot._picture import plot_mask

__all__ = ["plot_mask"]

__path__.append(old_paths(__name__))
