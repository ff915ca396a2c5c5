"""Draws the seed of dropout, in a way that torch.compile will not repeat for the backward pass.

Under a memory budget torch would recompute the draw instead of saving its result, and so drop other weights.
"""

from __future__ import annotations

import torch
from torch import Tensor

from megattn.core import torch_compat


def draw_seed(device: torch.device) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return _draw(device)
    return _draw_outside_the_graph(device) if torch_compat.saves_only_inputs() else _draw_and_save(device)


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


@torch.compiler.allow_in_graph
def _draw_and_save(device: torch.device) -> Tensor:
    with torch_compat.always_saved():
        return _draw(device)


@torch.compiler.disable(reason="an activation_memory_budget of 0 cannot save dropout's seed: use a budget above 0")
def _draw_outside_the_graph(device: torch.device) -> Tensor:
    return _draw(device)
