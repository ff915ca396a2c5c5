"""The optimiser: AdamW, with Muon for the blocks' matrices if that is asked for."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megattn.core.torch_compat import orthogonalized
from megattn.models.base import Model
from megattn.training.runtimes.base import Runtime

_MOMENTUM = 0.95


def make_optimizer(model: Model, runtime: Runtime) -> torch.optim.AdamW:
    """Weight decay applies only to matrices, and frozen weights get no state.

    The state is created up front, so that it can be sharded like the weights and a checkpoint can be loaded into it.
    """
    settings, trained = runtime.config.train, {x: name for name, x in model.named_parameters() if x.requires_grad}
    decayed = {x for x, name in trained.items() if x.dim() > 1 and not name.endswith("bias")}
    matrices = model.matrices() if settings.optimizer == "muon" else {}
    groups = [
        {"params": [x for x in trained if x in decayed], "weight_decay": settings.weight_decay},
        {"params": [x for x in trained if x not in decayed], "weight_decay": 0.0},
    ]
    # `capturable` keeps Adam's step count on the device, and so out of the compiled graph.
    optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, capturable=runtime.compiles)
    for weight in trained:
        moments = ("momentum",) if weight in matrices else ("exp_avg", "exp_avg_sq")
        optimizer.state[weight] = {moment: runtime.zeros_like(weight) for moment in moments}
    optimizer.register_step_pre_hook(lambda *_: _step_muon(optimizer, runtime))
    return optimizer


@torch.no_grad()
def _step_muon(optimizer: Any, runtime: Runtime) -> None:
    """The step of `torch.optim.Muon` with `match_rms_adamw`. It uses the gradients up, so AdamW skips these weights.

    That class refuses a stack of experts, and would compile the learning rate into XLA's graph.
    """
    group = optimizer.param_groups[0]
    iterate = functools.partial(_orthogonalized, getattr(torch, runtime.config.train.precision))
    for weight in group["params"]:
        if (momentum := optimizer.state[weight].get("momentum")) is None or weight.grad is None:
            continue
        momentum.lerp_(weight.grad, 1 - _MOMENTUM)
        update = runtime.map_matrices(iterate, weight.grad.lerp(momentum, _MOMENTUM))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.float() * (0.2 * math.sqrt(max(weight.shape[-2:])) * group["lr"]))
        weight.grad = None


def _orthogonalized(dtype: torch.dtype, x: Tensor) -> Tensor:
    with _Iterating(dtype, by_parts=x.dim() > 2 or x.device.type == "xla"):
        return orthogonalized(x) if x.dim() == 2 else torch.vmap(orthogonalized)(x) if len(x) else x.to(dtype)


class _Iterating(TorchFunctionMode):
    """Runs torch's iteration in the run's precision. It magnifies bfloat16's rounding, which differs between meshes.

    `by_parts` spells `addmm` out. torch_xla would run it on the host, and vmap would round each of its terms.
    """

    def __init__(self, dtype: torch.dtype, by_parts: bool) -> None:
        super().__init__()
        self._dtype, self._by_parts = dtype, by_parts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            return args[0].to(self._dtype)
        if func is Tensor.norm:  # torch_xla would sum in bfloat16, and the iteration diverges if the norm is too small.
            return args[0].float().norm().to(self._dtype)
        if func is not torch.addmm or not self._by_parts:
            return func(*args, **kwargs or {})
        product = (args[1] @ args[2]).float()
        return (kwargs["beta"] * args[0].float() + kwargs.get("alpha", 1) * product).to(self._dtype)
