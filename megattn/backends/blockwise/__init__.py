"""Attention in plain torch, a block of scores at a time, with its own backward pass and memory linear in the length.

`_plan` lists the blocks worth visiting, `_scores` computes one, `_passes` walks them forward and backward, and
`_autograd` joins the two passes. `_fused` takes the calls that torch's own CPU kernel computes exactly.
"""

from __future__ import annotations

from megattn.backends.blockwise import autograd, fused
from megattn.core.call import Call, Result


def attend(call: Call) -> Result:
    return fused.attend(call) if fused.is_exact(call) else autograd.attend(call)
