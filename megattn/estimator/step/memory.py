"""Says why a step does not fit, and which settings would help."""

from __future__ import annotations

import math

from megattn.common.errors import InputError
from megattn.hardware.chips import GIB
from megattn.hardware.slices import Slice
from megattn.training.schema import RunConfig

_BYTES_PER_PARAMETER = 16  # the weight, its gradient and AdamW's two moments, all in float32


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def check_state_fits(parameters: int, target: Slice) -> None:
    """Checks that the weights, gradients and optimiser state would fit the slice if they were perfectly sharded.

    This bound holds for every mesh, and needs no compiler.
    """
    state = parameters * _BYTES_PER_PARAMETER
    if state / target.chips > target.hbm:
        raise InputError(
            f"out of memory on {target.name}, whatever the mesh: {parameters:,} parameters with their gradients and "
            f"optimiser state take {gib(state / target.chips)} of HBM on each of {target.chips} chips, which have "
            f"{gib(target.hbm)}. Use a smaller model, or a slice of more than {math.ceil(state / target.hbm)} chips"
        )


def refusal(reason: str, config: RunConfig, target: Slice) -> InputError:
    """Returns an out-of-memory error that lists the remedies that apply to this config."""
    mesh, rows = config.mesh, config.train.part_size // config.mesh.row_shards
    remedies = {
        "set model.recompute=true": not config.model.recompute,
        "set model.keep_outputs=false": config.model.keep_outputs,
        "set model.keep_attention=false": config.model.keep_attention,
        "raise train.loss_chunks": config.train.loss_chunks < 16,
        "set train.bfloat16_residual=true": config.train.precision == "bfloat16" and not config.train.bfloat16_residual,
        "set train.precision=bfloat16": config.train.precision != "bfloat16",
        f"raise train.accumulation_steps, since a chip takes {rows} rows at once": rows > 1,
        "move chips from mesh.data to mesh.fsdp": mesh.shape["data"] > mesh.slices,
        "set mesh.sequence_parallel=true": mesh.tensor > 1 and not mesh.sequence_parallel,
        "raise mesh.context or mesh.tensor": True,
        "shorten data.seq_length, or use a larger slice": True,
    }
    advice = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    return InputError(f"out of memory on {target.name}, whose chips have {gib(target.hbm)}: {reason}. Try: {advice}")
