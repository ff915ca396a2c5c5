"""Builds the model that the keys under `model` describe, with its adapters and without its weights."""

from __future__ import annotations

import torch
from torch import nn

from megattn.integrations.lora import add_adapters
from megattn.models.base import Model
from megattn.models.config import ModelConfig
from megattn.models.gpt import GPT
from megattn.parallel import Sharding


def empty_model(
    config: ModelConfig, vocab_size: int, sharding: Sharding | None = None, sequence_parallel: bool = False
) -> Model:
    model: Model
    if config.transformers is None:
        with torch.device("meta"):
            model = GPT(config, vocab_size, sharding, sequence_parallel)
        linears = [
            name for name, x in model.get_submodule("blocks").named_modules(prefix="blocks") if isinstance(x, nn.Linear)
        ]
        linears = [name for name in linears if ".indexer." not in name and ".score_mod." not in name]
    else:
        from megattn.integrations.transformers.trained import TransformersModel

        model = TransformersModel(config, sharding, sequence_parallel)
        linears = model.linears()
    if config.lora is not None:
        add_adapters(model, linears, config.lora)
    return model
