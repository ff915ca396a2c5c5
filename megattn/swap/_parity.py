"""Compares a model's outputs on the user's batch, before and after a swap."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megattn.hardware.precision import full_float32, to_host
from megattn.swap._anatomy import tensors_in

# These tolerances are fractions of the largest output. Rounding errors in a deep model stay well below them.
_FULL_PRECISION, _HALF_PRECISION = 2e-4, 5e-2


def outputs(model: nn.Module, batch: Any) -> list[Tensor]:
    """Runs the model on `batch` in eval mode, and returns its floating-point outputs without the padded positions."""
    if not isinstance(batch, Tensor | tuple | list | Mapping):
        raise TypeError(f"check must be a batch: a tensor, a tuple of arguments or a mapping of them, got {batch!r}")
    args, kwargs = (
        ((), dict(batch)) if isinstance(batch, Mapping) else ((batch,) if isinstance(batch, Tensor) else batch, {})
    )
    if kwargs.get("segment_ids") is not None:
        raise ValueError("the model's own attention knows no segment_ids: leave them out of the batch in `check`")
    # Arguments other than tensors are copied, because a KV cache grows with each call.
    kwargs = {name: x if isinstance(x, Tensor) else copy.deepcopy(x) for name, x in kwargs.items()}
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), full_float32({weight.device.type for weight in model.parameters()}):
            found = [to_host(x) for x in tensors_in(model.eval()(*args, **kwargs)) if x.is_floating_point()]
    finally:
        for module, training in modes.items():
            module.training = training
    if not found:
        raise ValueError(f"check found no floating-point tensor among the outputs of {type(model).__name__}")
    real = kwargs.get("attention_mask")
    if not isinstance(real, Tensor) or real.dim() != 2:
        return found
    # We keep only per-token outputs if there are any. With left padding, a loss includes the prediction of the last pad
    # token, on which no two implementations agree.
    return [x[real.cpu().bool()] for x in found if x.shape[:2] == real.shape] or found


def compare(got: list[Tensor], want: list[Tensor]) -> float:
    """Returns the largest difference, as a fraction of the largest value in the same output.

    Raises a ValueError if the difference exceeds the tolerance for the outputs' precision.
    """
    errors = [
        torch.where(a == b, 0, a.float() - b.float()).abs().max()
        / b.float().nan_to_num(0, 0, 0).abs().max().clamp(1e-12)
        for a, b in zip(got, want, strict=True)
    ]
    error = torch.stack(errors).max().item()
    limit = _HALF_PRECISION if any(x.itemsize < 4 for x in want) else _FULL_PRECISION
    if not error <= limit:
        raise ValueError(
            f"the swap changes the outputs for the batch in `check` by {error:.2g} of their size, above {limit:g}, "
            "so the model is left as it was. Check in float32 if it is in half precision, and with an unpacked batch "
            "if this one is packed: the model's own attention may let documents see each other"
        )
    return error


def record(model: nn.Module, error: float | None) -> None:
    if error is None:
        vars(model).pop("_megattn_parity", None)
    else:
        vars(model)["_megattn_parity"] = error


def recorded(model: nn.Module) -> float | None:
    error: float | None = vars(model).get("_megattn_parity")
    return error
