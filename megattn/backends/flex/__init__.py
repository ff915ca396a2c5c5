"""torch's FlexAttention, compiled, and steered by megattn's tile tables.

`limits` says which calls it cannot take on a device, `tiles` lists the tiles to visit, `mods` writes the mask_mod and
the score_mod, `selection` serves both for blocks that are chosen at run time, `large_scores` keeps the scores in range,
and `kernel` compiles FlexAttention and calls it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from megattn.backends.interface import Backend
from megattn.core.operands import Result

if TYPE_CHECKING:
    from megattn.core.call import Call


class Flex(Backend):
    name = "flex"
    supports = frozenset(
        {
            "backward",
            "captured",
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
        from megattn.backends.flex import kernel

        return kernel.attend(call)

    def obstacle(self, call: Call, device_type: str) -> str | None:
        from megattn.backends.flex import limits

        return limits.unsupported(call, device_type)
