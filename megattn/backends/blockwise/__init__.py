"""Attention in plain torch, one block of scores at a time, so that its memory is linear in the length.

`plan` lists the blocks worth visiting, `scores` computes one block, `passes` walks the blocks forward and backward,
and `ops` joins the two passes for autograd. `gathered` plans blocks that are selected at run time, and `fused` takes
the calls that torch's own CPU kernel computes exactly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from megattn.backends.interface import Backend
from megattn.core.operands import Result

if TYPE_CHECKING:
    from megattn.core.call import Call


class Blockwise(Backend):
    name = "blockwise"
    ignores_padding = True
    supports = frozenset(
        {
            "backward",
            "captured",
            "dropout",
            "float64",
            "key_shard",
            "lse",
            "mask",
            "max_logit",
            "score_mod",
            "segment_ids",
            "selection",
            "shard",
            "softcap",
        }
    )

    def attend(self, call: Call) -> Result:
        from megattn.backends.blockwise import fused, ops

        return fused.attend(call) if fused.is_exact(call) else ops.attend(call)
