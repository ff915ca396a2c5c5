"""torch's FlexAttention, compiled, and steered by our tile tables.

`_limits` says which calls it cannot take on a device, `_tiles` lists the tiles to visit, `_mods` writes the mask_mod
and the score_mod, and `_kernel` compiles and calls it.
"""

from megattn.backends.flex.kernel import attend
from megattn.backends.flex.limits import obstacle

__all__ = ["attend", "obstacle"]
