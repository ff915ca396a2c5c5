"""Pictures of a mask, and of the tiles that the kernel visits for it."""

from megattn.plot._picture import plot_mask

__all__ = ["plot_mask"]
