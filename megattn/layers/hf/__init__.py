"""Turns a Hugging Face attention module into a SparseSelfAttention, by what the module has and does.

`parts` and `indexer` find the weights. `host` finds what the module's model would hand it, and `mask` reads the mask.
`guesses` lists the settings that the module might have, and `trial` keeps the one that gives the module's outputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megattn.layers.config import AttentionConfig
from megattn.layers.hf.parts import Parts
from megattn.layers.hf.trial import proven_guess

Layer = TypeVar("Layer", bound=nn.Module)


def convert(module: nn.Module, make: Callable[[AttentionConfig], Layer], changes: Mapping[str, Any]) -> Layer:
    """Returns the layer that `make` builds from the module's settings and the changes, with the module's weights."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an attention module, such as model.model.layers[0].self_attn, got {module!r}")
    if overrides := set(getattr(vars(module).get("_megattn"), "overrides", ())) - {"backend", "sharding", "tiling"}:
        raise ValueError(
            f"this module is swapped, with the override {', '.join(sorted(overrides))}: call megattn.swap.restore on "
            "its model, and pass the same as fields of the layer"
        )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        try:
            with torch.autocast("cpu", enabled=False):
                parts = Parts(module)
                guess = proven_guess(module, parts)
        except ValueError as error:
            raise ValueError(f"{type(module).__name__} cannot become a SparseSelfAttention: {error}") from error
        layer = make(dataclasses.replace(guess.config, **changes))
        with torch.enable_grad():  # A joined weight then needs a gradient if its pieces do.
            weights = parts.weights(module, guess.arrangement)
        _load(layer, weights, changes)
    return layer.to(weights["linear_proj.weight"].device).train(module.training)


def _load(layer: nn.Module, weights: Mapping[str, Tensor], changes: Mapping[str, Any]) -> None:
    """A parameter that one of the changes added keeps its first value."""
    own, dtype = dict(layer.named_parameters()), weights["linear_proj.weight"].dtype
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            raise ValueError(f"the changes {dict(changes)} leave no place for the module's {name}: remove the cause")
    for name, old in own.items():
        source = weights.get(name, old)
        new = source.detach().to(old.device, source.dtype if name in weights else dtype, copy=True).contiguous()
        if isinstance(old, DTensor) and name in weights:
            new = distribute_tensor(new, old.device_mesh, old.placements)
        owner, _, leaf = name.rpartition(".")
        setattr(layer.get_submodule(owner), leaf, nn.Parameter(new, source.requires_grad))
