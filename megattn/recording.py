"""Records what each head does, by running every attention call of a model once more."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from megattn.backends.saved_activations import replaced_by
from megattn.core import torch_compat
from megattn.core.call import Call
from megattn.core.operands import Operands, Result
from megattn.core.rotation import without_rotary
from megattn.core.settings import Settings
from megattn.formulas.tracing.binding import as_function, fitted
from megattn.functional import observers
from megattn.parallel import Sharding

_MOST_TOKENS = 4096  # for weights


@dataclass(frozen=True)
class Record:
    """One attention call, without its dropout."""

    name: str  # of the module that made it
    max_logit: Tensor  # [H], the greatest score of a visible key
    entropy: Tensor  # [H] in nats, the mean over the queries that see a key. A sink counts as one more key.
    weights: Tensor | None  # [B, H, Sq, Sk]


@contextlib.contextmanager
def record(model: nn.Module, weights: bool = False) -> Iterator[list[Record]]:
    """Yields a list, which gets a `Record` for each call of megattn's attention that the model makes in this thread.

    The model's results stay as they are. Meanwhile torch.compile is switched off.

    Args:
        model: A swapped model, a `SparseSelfAttention`, or any module that calls `megattn.attention`.
        weights: Whether to keep the attention weights, for at most 4,096 keys.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if observers.current is not None:
        raise ValueError("this thread is recording already: record the outermost model, once")
    names, thread = {module: name for name, module in model.named_modules()}, threading.get_ident()
    records, running = list[Record](), list[str]()

    def enter(module: nn.Module, _: Any) -> None:
        if module in names and threading.get_ident() == thread:
            running.append(names[module])

    def leave(module: nn.Module, *_: Any) -> None:
        if module in names and threading.get_ident() == thread:
            running.pop()

    def observe(*call: Any) -> None:
        if running and not torch_compat.is_recomputing():
            observers.current = None
            try:
                records.append(Record(running[-1], *_measured(weights, *call)))
            finally:
                observers.current = observe

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
        torch.compiler.set_stance("force_eager"),
    ):
        observers.current = observe
        try:
            yield records
        finally:
            observers.current = None
    if not records:
        raise ValueError(
            f"{type(model).__name__} made no call of megattn's attention: swap it, and call it in the block"
        )


def _measured(
    with_weights: bool,
    attend: Callable[..., Result],
    settings: Settings,
    operands: Operands,
    score_mod: Any,
    q_offset: Any,
    sharding: Sharding | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Entropy is lse less the mean score, which is the slope of lse in a factor on all scores."""
    q, k, sinks = operands.q, operands.k, operands.sinks
    if is_fake(q) or hasattr(q, "device_mesh"):
        raise ValueError("record cannot see into DTensors or a model that is being traced: run the plain model")
    if with_weights and k.shape[2] > _MOST_TOKENS:
        raise ValueError(f"weights are kept for at most {_MOST_TOKENS} keys, got {k.shape[2]}: use a shorter input")
    if with_weights and sharding is not None and sharding.balanced:
        raise ValueError("weights would come in the shards' token order: record with balanced=False")
    own = None if score_mod is None else as_function(fitted(score_mod, (*q.shape[:3], k.shape[2])))

    def scaled(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        score = score if own is None else own(score, b, h, q_idx, kv_idx)
        return torch.where(score > -math.inf, score.clamp(min=-1e30) * factors[h], -math.inf)

    # A checkpoint around the call must not count what is saved here.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), unseen, replaced_by(None):
        apart: Any = {name: x.detach().clone() for name, x in operands._asdict().items() if isinstance(x, Tensor)}
        call = without_rotary(Call(settings._replace(dropout=0.0), operands._replace(**apart)))
        factors = torch.ones(q.shape[1], device=q.device, requires_grad=True)
        with_stats = call.settings._replace(needs_lse=True, needs_max=True)
        result = attend(with_stats, call.operands, scaled, q_offset, sharding, backend)
        sees = (most := result.max_logit) > -math.inf
        lse = torch.where(sees, result.lse, 0)
        (scores,) = torch.autograd.grad(lse.sum(), factors)
    with torch.no_grad():
        if sinks is not None:
            logits = sinks.float().clamp(min=-1e30)[:, None]
            scores = scores + torch.where(sees, (logits - lse).exp() * logits, 0).sum((0, 2))
        entropy = ((lse.sum((0, 2)) - scores) / sees.sum((0, 2))).clamp(min=0)
        if not with_weights:
            return most.amax((0, 2)), entropy, None
        q, k = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in call.operands[:2])
        identity = torch.eye(k.shape[2], dtype=k.dtype, device=k.device).expand(*k.shape[:2], -1, -1)
        whole = call.operands._replace(q=q, k=k, v=identity)
        found = attend(call.settings._replace(tiling=None), whole, score_mod, q_offset, sharding, "blockwise").out
    return most.amax((0, 2)), entropy, found
