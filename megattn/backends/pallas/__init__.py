"""The Pallas kernels behind torch tensors.

`ops` makes them a pair of custom ops, and `bridges` runs their JAX program on each kind of device.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from megattn.backends.interface import Backend
from megattn.core.operands import Result

if TYPE_CHECKING:
    from megattn.core.call import Call


class Pallas(Backend):
    name = "pallas"
    ignores_padding = True
    supports = frozenset(
        {
            "backward",
            "captured",
            "dropout",
            "key_shard",
            "lse",
            "mask",
            "max_logit",
            "ring",
            "rotary",
            "score_mod",
            "segment_ids",
            "selection",
            "shard",
            "softcap",
            "tiling",
            "ulysses",
            "xla_mesh",
        }
    )

    def attend(self, call: Call) -> Result:
        import megattn.backends.pallas.ops as ops

        return ops.attend(call, self.name)

    def _outputs_for(self, call: Call, result: Result) -> list[Any]:
        import megattn.backends.pallas.ops as ops

        return ops.outputs_for(call, result)


class PallasCallJax(Pallas):
    """The same kernels, through torch_xla's own bridge `call_jax`."""

    name = "pallas_call_jax"
