"""Keeps a swap from changing a config that another model shares."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from transformers.configuration_utils import PreTrainedConfig

from megattn.swap._anatomy import viewed


def copy_configs(model: nn.Module) -> None:
    """Gives the model its own copies of its configs.

    Another model may have been built from the same config object, and must not change along with this one.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        configs = {name: x for name, x in vars(module).items() if isinstance(viewed(x), PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, memo) for name, config in configs.items()})
