"""The optimiser: AdamW, with Muon for the blocks' matrices if that is asked for."""

from __future__ import annotations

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
    for weight in group["params"]:
        if (momentum := optimizer.state[weight].get("momentum")) is None or weight.grad is None:
            continue
        momentum.lerp_(weight.grad, 1 - _MOMENTUM)
        update = runtime.map_matrices(_orthogonalized, weight.grad.lerp(momentum, _MOMENTUM))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.float() * (0.2 * math.sqrt(max(weight.shape[-2:])) * group["lr"]))
        weight.grad = None


def _orthogonalized(x: Tensor) -> Tensor:
    if x.dim() == 2 and x.device.type != "xla":
        return orthogonalized(x)
    with _PlainProducts():
        return orthogonalized(x) if x.dim() == 2 else torch.vmap(orthogonalized)(x) if len(x) else x.bfloat16()


class _PlainProducts(TorchFunctionMode):
    """torch_xla would run the iteration's `addmm` on the host, and vmap would round each of its terms."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.addmm:
            return func(*args, **kwargs or {})
        return (kwargs["beta"] * args[0].float() + kwargs.get("alpha", 1) * (args[1] @ args[2]).float()).bfloat16()
