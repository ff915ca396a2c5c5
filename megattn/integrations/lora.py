"""LoRA through peft: puts adapters into a model, draws their first values, and merges them into stored weights."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megattn.common.errors import InputError
from megattn.common.imports import require
from megattn.models.config import LoraConfig
from megattn.models.weights import StoredWeights, WeightChunk, base_name, is_adapter
from megattn.parallel.layout.base import ParallelLinear

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def peft_config(settings: LoraConfig, targets: Collection[str], **more: Any) -> Any:
    require("peft", "model.lora", "hf")
    import peft

    options: Any = {"r": settings.rank, "lora_alpha": settings.alpha, "lora_dropout": settings.dropout}
    return peft.LoraConfig(**options, target_modules=sorted(targets), **more)


def add_adapters(model: nn.Module, linears: Sequence[str], settings: LoraConfig) -> None:
    """`linears` names the modules that may get one."""
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise InputError(f"model.lora.targets has {target!r}, which ends no linear layer's name; there are {names}")
    targets = [name for name in linears if f".{name}".endswith(tuple(f".{x}" for x in settings.targets) or "")]
    config, holder = peft_config(settings, targets), nn.Module()
    for name, child in model.named_children():  # peft would read a model's config, and change the targets to suit it.
        holder.add_module(name, child)
    import peft

    with warnings.catch_warnings(), torch.device("meta"):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft then corrects it for each module.
        peft.inject_adapter_in_model(config, holder, low_cpu_mem_usage=True)
        for wrapper in map(model.get_submodule, targets):
            _lay_out(wrapper)


def _lay_out(wrapper: Any) -> None:
    """On a mesh, A takes its input and B gives its output where the projection beneath them does."""
    if isinstance(base := wrapper.base_layer, ParallelLinear):
        for matrices, split in ((wrapper.lora_A, "row"), (wrapper.lora_B, "column")):
            outputs, inputs = matrices["default"].weight.shape
            matrices["default"] = base.layout.projection(base.kind if base.kind == split else "whole", inputs, outputs)


def first_adapter(name: str, shape: Sequence[int], random: torch.Generator) -> Tensor:
    """As in peft, A starts like a linear layer and B at zero."""
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=random) if name.endswith(_A) else torch.zeros(shape)


def adapters_in(weights: StoredWeights) -> dict[str, tuple[str, str]]:
    """Returns the names of A and B, by the name of their module."""
    return {(module := name.removesuffix(_A)): (name, module + _B) for name in weights.shapes if name.endswith(_A)}


class MergedWeights(StoredWeights):
    """The weights of the model without adapters. The modules in `transposed` store theirs as [in, out]."""

    def __init__(self, stored: StoredWeights, scale: float, transposed: Collection[str] = ()) -> None:
        self.location, self._stored, self._scale, self._transposed = stored.location, stored, scale, transposed
        self._names, self._adapters = {base_name(x): x for x in stored.shapes if not is_adapter(x)}, adapters_in(stored)
        self.shapes = {name: stored.shapes[own] for name, own in self._names.items()}

    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        if not self._scale or (module := name.removesuffix(".weight")) not in self._adapters:
            yield from self._stored.read_chunks(self._names[name], rows)
            return
        down, up = map(self._stored.read, self._adapters[module])
        change = self._scale * up @ down
        yield WeightChunk(
            (0, 0), self._stored.read(self._names[name]) + (change.T if module in self._transposed else change)
        )
