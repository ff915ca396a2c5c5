"""Dense attention, written to be read. It holds every score, so its memory grows with the square of the length."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megattn.backends.interface import Backend
from megattn.core.operands import Result

if TYPE_CHECKING:
    from megattn.core.call import Call


class Reference(Backend):
    name = "reference"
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
        from megattn.backends.reference import dense

        return dense.attend(call)
