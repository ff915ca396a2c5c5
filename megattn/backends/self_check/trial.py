"""Runs one chip's part of a call alone, and holds both passes against plain attention."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from megattn.backends.registry import REGISTERED
from megattn.backends.self_check.data import TrialData
from megattn.backends.self_check.expected import Expected
from megattn.backends.self_check.outline import Dims, Outline
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.hardware import xla_compat

_NO_KEY = -7.0  # stands for the statistics' -inf, which cannot be subtracted


class Outcome(NamedTuple):
    errors: dict[str, float]  # each result's worst error, as a share of what rounding may explain
    compared: int  # the sampled queries that saw a key

    @property
    def fault(self) -> str | None:
        wrong = [
            f"{name} is not finite" if error == math.inf else f"{name} is {error:,.1f} times as far off as allowed"
            for name, error in self.errors.items()
            if error > 1
        ]
        return f"it differs from plain attention: {', '.join(wrong)}" if wrong else None


def run(part: Outline, device: torch.device) -> Outcome:
    with torch.device("cpu"):  # The default type of tensors may be a GPU's.
        inputs = TrialData(part)
        expected = Expected(inputs)
    found = passes(part, *on_device(inputs, expected.d_out, expected.d_lse, device))
    # On a lazy device, this is where both passes are compiled, as one program.
    results = xla_compat.fetch(list(found.values())) if device.type == "xla" else [x.cpu() for x in found.values()]
    if expected.is_undefined:
        return Outcome({}, 0)
    errors = {name: _error(name, x, expected, inputs) for name, x in zip(found, results, strict=True)}
    return Outcome(errors, expected.compared)


def layouts(part: Outline, device_type: str, chip: str | None) -> list[list[str]]:
    """Returns the tiles and the tuned paths of each of a Pallas part's passes. This loads JAX."""
    with xla_compat.sharing_the_tpu_with_jax() if device_type == "xla" else contextlib.nullcontext():
        from megattn.pallas import export

        names, dims = part.operands.flatten()
        structs = [
            export.struct((x.shape[0], 2, x.shape[1]), "int32") if x.dtype == "int64" else export.struct(*x[:2])
            for x in dims
        ]
        return export.layouts(part.settings, names, chip, structs, 1 + part.trains)


def on_device(inputs: TrialData, d_out: Tensor, d_lse: Tensor, device: torch.device) -> tuple[Call, Tensor, Tensor]:
    """Returns the call and its cotangents. A back end that promises to ignore padding finds NaN there."""
    part, operands = inputs.part, inputs.call.operands
    if operands.q_ids is not None and REGISTERED[part.backend].ignores_padding:
        for x, ids in zip((d_out, *operands[:3]), (operands.q_ids,) * 2 + (operands.k_ids,) * 2, strict=True):
            x.masked_fill_(ids[:, None, :, None] < 0, math.nan)
    (names, tensors), (_, dims) = operands.flatten(), part.operands.flatten()
    move = _like if part.backend == "flex" else lambda x, _, device: x.to(device, copy=True)
    call = Call(part.settings, Operands.unflatten(names, list(map(move, tensors, dims, itertools.repeat(device)))))
    for x in _trained(call).values():
        x.requires_grad_(part.trains)
    return call, d_out.to(device), d_lse.to(device)


def passes(part: Outline, call: Call, d_out: Tensor, d_lse: Tensor) -> dict[str, Tensor]:
    """Runs the forward pass once, and the backward pass if the part has one. Returns their results by name."""
    backend, settings, trained = REGISTERED[part.backend], part.settings, _trained(call)
    with torch.set_grad_enabled(part.trains):
        is_safe = backend.ignores_padding or call.operands.q_ids is None
        result = backend.attend(call if is_safe else call.with_zeroed_padding())
    found = {"out": result.out}
    if settings.needs_lse:
        found["lse"] = result.lse if result.lse_offset is None else result.lse + result.lse_offset
    if settings.needs_max:
        found["max_logit"] = result.max_logit
    if part.trains:
        count, wanted = 1 + settings.needs_lse, list(trained.values())
        gradients = torch.autograd.grad(result[:count], wanted, (d_out, d_lse)[:count], materialize_grads=True)
        found |= dict(zip(trained, gradients, strict=True))
    return {name: x.detach() for name, x in found.items()}


def _trained(call: Call) -> dict[str, Tensor]:
    captured = {f"d_captured {place}": call.operands.captured[place] for place in call.settings.trained()}
    gains = {} if call.operands.gains is None else {"d_gains": call.operands.gains}
    return {"dq": call.q, "dk": call.k, "dv": call.v} | captured | gains


def _like(x: Tensor, dims: Dims, device: torch.device) -> Tensor:
    """Gives x the caller's strides unless they overlap, so that the caller's own call finds its kernel compiled."""
    axes = sorted((stride, size) for stride, size in zip(dims.strides, dims.shape, strict=False) if size > 1)
    if not axes or any(inner * size > outer for (inner, size), (outer, _) in itertools.pairwise([(1, 1), *axes])):
        return x.to(device, copy=True)
    return torch.empty_strided(dims.shape, dims.strides, dtype=x.dtype, device=device).copy_(x)


def _error(name: str, got: Tensor, expected: Expected, inputs: TrialData) -> float:
    """Returns the worst token's error, as a share of the error that it may have."""
    terms, call, is_statistic = expected.terms[name], inputs.call, name in ("lse", "max_logit")
    smallest = torch.finfo(got.dtype).smallest_normal
    left = got.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if is_statistic:
        left = left.nan_to_num(math.nan, math.inf, _NO_KEY)[..., None]
    elif name.startswith("d_"):
        left = left.view(-1, 1)
    # What no sample covers: an output is a mean of values, a statistic is anything finite, and a gradient is 0.
    noise = left.new_full(left.shape[:-1], 1e30 if is_statistic else 0.0)
    if name == "out":
        noise += 2 * math.sqrt(left.shape[3]) / (1 - call.settings.dropout) / expected.unit
        if call.operands.q_ids is not None:
            noise *= call.operands.q_ids[:, None] >= 0
    largest = 0.0
    for where, values, variance in terms:
        left[where] -= values.nan_to_num(neginf=_NO_KEY).float()
        noise[where] = own = (variance if is_statistic else variance.maximum(values.square().sum(1))).sqrt().float()
        largest = max([largest, *own.tolist()])
    floor = largest / 2048 + smallest * math.sqrt(left.shape[-1])  # Weights far below the others underflow.
    errors = left.norm(dim=-1).double() / (expected.unit * (noise.double() + floor))
    if not name.startswith("d_"):  # A mesh drops the tokens with which it padded the call.
        errors = errors[..., inputs.keys < inputs.k_len if name in ("dk", "dv") else inputs.queries < inputs.q_len]
    return float(errors.where(errors.isfinite(), 0 if expected.has_nan else math.inf).max())
