"""Runs attention on a device, and holds its output and gradients against the float64 reference on the CPU."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn import masks
from megattn.backends import dispatch
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.functional import attention, attention_with_stats
from megattn.hardware import devices
from megattn.hardware.devices import full_float32, to_host
from megattn.parallel import Sharding

_TIMED_ROUNDS = 3
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 2e-2}  # of each array's largest value, or of 1
_BATCH, _HEADS, _KV_HEADS = 2, 4, 2
_BIASES = 16
_NO_KEY = -7.0  # stands for the statistics' -inf, which cannot be subtracted


class Trial(NamedTuple):
    name: str
    mask: masks.Mask
    length: int
    head_size: int
    trains: bool = True
    softcap: float | None = None
    sinks: bool = False
    kv_heads: int = _KV_HEADS
    value_size: int | None = None
    queries: int | None = None  # if they are fewer than the keys
    q_offset: tuple[int, int] | None = None  # for each row
    learned_bias: bool = False
    dropout: float = 0.0
    stats: bool = False
    float32: bool = False  # even on a device that trains in bfloat16
    parents: tuple[int, ...] | None = None  # of the three segments


TRIALS = (
    Trial("training: causal, documents, softcap", masks.causal(), 1024, 128, softcap=2.0),
    Trial("training: window, documents, sinks, odd sizes", masks.window(200), 577, 80, sinks=True),
    Trial("inference: causal, documents", masks.causal(), 384, 64, trains=False),
)


def dtype_for(device: torch.device) -> torch.dtype:
    """What people train in there."""
    return torch.bfloat16 if device.type == "cuda" or devices.tpu_chip(device.type) else torch.float32


def choices(device: torch.device) -> Iterator[tuple[str, dispatch.Choice]]:
    for purpose, trains, dropout in (("training", True, 0.0), ("with dropout", True, 0.1), ("inference", False, 0.0)):
        x = torch.empty(_BATCH, _HEADS, 256, 64, device="meta", requires_grad=trains)
        yield purpose, dispatch.explain(Call(Settings(masks.causal(), dropout=dropout), Operands(x, x, x)), device.type)


def dtype_of(trial: Trial, device: torch.device) -> torch.dtype:
    return torch.float32 if trial.float32 else dtype_for(device)


def errors(trial: Trial, device: torch.device, backend: str, sharding: Sharding | None = None) -> dict[str, float]:
    """The greatest error of each result, on the scale of TOLERANCE."""
    dtype = dtype_of(trial, device)
    attend = functools.partial(attention_with_stats if trial.stats else attention, backend=backend, sharding=sharding)
    with full_float32([device.type] if trial.float32 else []):
        got = _results(trial, dtype, {"device": device, "dtype": dtype}, attend)
    reference = functools.partial(attend, backend="reference", sharding=None)
    if trial.dropout:
        reference = functools.partial(_dropping, got["out"].view(_BATCH, _HEADS, trial.length, -1))
    want = _results(trial, dtype, {"device": "cpu", "dtype": torch.float64}, reference)
    return {name: float((got[name] - x).abs().max() / x.abs().max().clamp(min=1)) for name, x in want.items()}


def _results(trial: Trial, dtype: torch.dtype, place: dict[str, Any], attend: Callable[..., Any]) -> dict[str, Tensor]:
    d_out, d_lse, inputs = _inputs(trial, dtype, place)
    ids = torch.arange(trial.length) // torch.tensor([[trial.length // 3], [trial.length * 3 // 4]])
    ids[0, -20:] = -1
    options: dict[str, Any] = {"softcap": trial.softcap, "sinks": inputs.get("sinks"), "dropout": trial.dropout}
    if trial.queries is None:
        options["segment_ids"] = ids.to(place["device"])
    if trial.parents is not None:
        options["segment_parents"] = torch.tensor([trial.parents]).to(place["device"])
    if trial.q_offset is not None:
        options["q_offset"] = torch.tensor(trial.q_offset).to(place["device"])
    if trial.learned_bias:
        bias = inputs["bias"]
        options["score_mod"] = lambda score, b, h, i, j: score + bias[h, (i - j).abs().clamp(max=_BIASES - 1)]

    out = attend(inputs["q"], inputs["k"], inputs["v"], trial.mask, **options)
    results = dict(zip(("out", "lse", "max"), out, strict=True)) if trial.stats else {"out": out}
    if trial.trains:
        ends = [(results["out"], d_out), *([(results["lse"], d_lse.to(results["lse"].dtype))] if trial.stats else [])]
        gradients = torch.autograd.grad([x for x, _ in ends], list(inputs.values()), [d for _, d in ends])
        results |= {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}
    joined = torch.cat([x.detach().flatten() for x in results.values()])  # one graph, on a lazy device
    joined = to_host(joined).double().nan_to_num(torch.nan, torch.inf, _NO_KEY)
    return dict(zip(results, joined.split([x.numel() for x in results.values()]), strict=True))


def _inputs(trial: Trial, dtype: torch.dtype, place: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Draws the gradients of the output and of lse, and the tensors that get gradients. `dtype` holds them exactly."""
    generator = torch.Generator().manual_seed(0)
    queries, keys = (_BATCH, _HEADS, trial.queries or trial.length), (_BATCH, trial.kv_heads, trial.length)
    size, value_size = trial.head_size, trial.value_size or trial.head_size
    shapes: dict[str, tuple[int, ...]]
    shapes = {"d_out": (*queries, value_size), "q": (*queries, size), "k": (*keys, size), "v": (*keys, value_size)}
    if trial.sinks:
        shapes["sinks"] = (_HEADS,)
    if trial.learned_bias:
        shapes["bias"] = (_HEADS, _BIASES)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in (shapes | {"d_lse": queries}).items()}
    if trial.dropout:  # The output's first columns then show which weights the device kept.
        drawn["v"][..., : trial.length] = torch.eye(trial.length)
    placed = {name: x.to(dtype).to(**place) for name, x in drawn.items()}
    d_out, d_lse = placed.pop("d_out"), placed.pop("d_lse")
    return d_out, d_lse, {name: x.requires_grad_(trial.trains) for name, x in placed.items()}


def _dropping(
    seen: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: masks.Mask, dropout: float, **options: Any
) -> Tensor:
    """Computes attention without the weights that the device dropped, which its output `seen` shows."""
    length = k.shape[2]
    identity = torch.eye(length, dtype=v.dtype).expand(*k.shape[:3], length)
    weights, kept = attention(q, k, identity, mask, **options, backend="reference"), seen[..., :length] != 0
    dropped = ~kept[weights > 0]
    if abs((share := float(dropped.double().mean())) - dropout) > 6 * math.sqrt(dropout / len(dropped)):
        raise ArithmeticError(f"a dropout of {dropout} dropped {share:.3f} of the weights")
    return (weights * kept / (1 - dropout)) @ v.repeat_interleave(_HEADS // k.shape[1], 1)


def best_seconds(work: Callable[[], Any], kind: str, calls: int) -> tuple[float, Any]:
    """Returns the time of one call, and its result. Each round queues its calls back to back, and the best counts."""
    rounds, (launch, wait) = [], _launch_and_wait(kind)
    for _ in range(1 + _TIMED_ROUNDS):  # The first round compiles.
        start, results = time.perf_counter(), []  # A device that defers its work might skip results that are dropped.
        for _ in range(calls):
            results.append(work())
            launch()
        wait()
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds[1:]), results[-1]


def _launch_and_wait(kind: str) -> tuple[Callable[[], object], Callable[[], object]]:
    if kind != "xla":
        return lambda: None, getattr(torch, kind).synchronize
    import torch_xla
    import torch_xla.core.xla_model as xm

    return torch_xla.sync, xm.wait_device_ops
