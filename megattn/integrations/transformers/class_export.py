"""Writes a class of transformers as its own `save_pretrained` would, one block at a time."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from megattn.common.errors import InputError
from megattn.integrations.transformers import classes, described, trial
from megattn.integrations.transformers.class_weights import ClassWeights
from megattn.integrations.transformers.saved_swap import KEY, NotStorableError, encode
from megattn.integrations.transformers.weights import ModelFiles
from megattn.models.config import ModelConfig
from megattn.models.weights import StoredWeights
from megattn.swap.layer import KEEP_THE_RESULT
from megattn.swap.plan import find_sites, save_plan


class ClassExport:
    """It has the attributes of `Translation` that an export reads."""

    is_stock = True

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._facts = config, trial.facts_of(config.transformers or {}, config.model_class)
        self._model = model = classes.build(config.transformers or {}, config.model_class)
        overrides = described.overrides_of(config)
        plan: Any = {
            name: {key: x for key, x in own.items() if key not in KEEP_THE_RESULT} for name, own in overrides.items()
        }
        for key, value in (each for own in plan.values() for each in own.items()):
            try:
                encode(key, value)
            except NotStorableError:
                raise InputError(f"a config.json cannot hold this model's {key}, {value}, which is code") from None
        if any(plan.values()):
            trial.swap(model, plan := self._facts.plan | plan)
            save_plan(model, find_sites(model), plan)
        self.settings = json.loads(model.config.to_json_string()) | {"architectures": [self._facts.name]}
        self.settings.pop("auto_map", None)  # The export has none of that code.
        self.is_swapped = KEY in self.settings
        if not self.is_swapped and any(layer.softcap for layer in config.pattern()):
            self.settings["attn_implementation"] = "eager"  # transformers' default, sdpa, leaves the softcap out.

    def group_of(self, name: str) -> str:
        """Weights that the files may hold as one tensor have the same group."""
        return next((block for block in self._facts.blocks if name.startswith(f"{block}.")), "")

    def tensors(self, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        state = self._model.state_dict()
        own = {name: self._rounded(name, x, dtype).view(state[name].shape) for name, x in weights.items()}
        return revert_weight_conversion(self._model, own)

    def _rounded(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if any(each in name for each in self._model._keep_in_fp32_modules_strict or ()) else x.to(dtype)

    def prove(self, folder: Path, weights: StoredWeights, dtype: torch.dtype) -> str:
        files = ModelFiles(str(folder))
        model = classes.build(classes.settings_in(files.read_json("config.json") or {}), self._config.model_class)
        found = ClassWeights(files, model)
        for name in sorted(found.shapes.keys() | weights.shapes.keys()):
            is_shared = name in found.shapes and name in weights.shapes
            if not (is_shared and found.read(name).equal(self._rounded(name, weights.read(name), dtype).float())):
                raise InputError(
                    f"the export as {self._facts.name} was discarded, because transformers reads its {name} back "
                    "differently. The checkpoint is unharmed: try another release of transformers, and report this"
                )
        return "Read back by transformers' rules, its weights equal the run's."
