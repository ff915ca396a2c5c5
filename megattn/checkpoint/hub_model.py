"""A Hugging Face model as the pretrained model of a run."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch

from megattn.checkpoint.pretrained import Pretrained
from megattn.common.errors import InputError
from megattn.integrations.transformers import classes, config, described, weights
from megattn.integrations.transformers.class_weights import ClassWeights
from megattn.integrations.transformers.config import with_saved_swap
from megattn.integrations.transformers.trial import facts_of
from megattn.integrations.transformers.weights import CONFIG, GENERATION_CONFIG, ModelFiles, SafetensorsWeights
from megattn.models.gpt import GPT
from megattn.models.weights import StoredWeights, shapes_of

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_ANY_LENGTH = 4096  # for a config that names no limit
_ADAPTER = "adapter_config.json"


class HubModel(Pretrained):
    """The GPT computes it if it can, unless `by_class` asks for transformers' class or `reference` names one."""

    def __init__(self, name: str, by_class: bool = False, reference: str | None = None) -> None:
        self.name, self._files = name, ModelFiles(name)
        self._by_class, self._reference, self._raw = by_class or reference is not None, reference, self._read_config()
        if "text_config" in self._raw:
            self.remark = "Only its language model is used"

    @functools.cached_property
    def keys(self) -> dict[str, dict[str, Any]]:  # type: ignore[override]
        try:
            data = {"tokenizer": self.name, "separator": None, "add_special_tokens": True}
            return {"model": self._model_keys(), "data": data}
        except InputError as error:
            raise InputError(f"{self.name} cannot be used: {error}") from None

    def _model_keys(self) -> dict[str, Any]:
        if self._raw.get("model_type") == config.OWN_TYPE:
            return config.own_keys(self._raw)
        if not self._by_class:
            with contextlib.suppress(InputError):
                return with_saved_swap(config.model_keys(self._raw), self._raw)
        settings = classes.settings_in(self._raw)
        modules = list(facts_of(settings, self._reference).layers)
        return with_saved_swap(described.keys_of(settings, self._reference), self._raw, modules)

    def empty_class(self) -> Any:
        return classes.build(classes.settings_in(self._raw), self._reference)

    def open_weights(self) -> StoredWeights:
        if self.config.transformers is not None:
            return ClassWeights(self._files, self.empty_class(), "text_config" in self._raw)
        with torch.device("meta"):
            shapes = shapes_of(GPT(self.config, self.keys["model"]["vocab_size"]))
        if self._raw["model_type"] == config.OWN_TYPE:
            sources = {name: weights.own_sources_of(name, shape) for name, shape in shapes.items()}
        else:
            sources = {name: weights.sources_of(name, shape, self.config) for name, shape in shapes.items()}
        return SafetensorsWeights(self._files, shapes, sources)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self._files.find, _VOCABULARIES))

    def packed_tokenizer(self) -> None:
        # Without these files, transformers makes up a tokenizer that knows only the special tokens.
        if not self.has_tokenizer:
            raise InputError(f"{self.name} has no tokenizer: set data.tokenizer to the one that it was trained with")

    def _read_config(self) -> dict[str, Any]:
        if (path := Path(self.name).expanduser()).is_file():
            raise InputError(f"{self.name} is a file: name the folder of the model or the run, such as {path.parent}")
        raw = self._files.read_json(CONFIG)
        may_be_adapter = raw is None or self._files.folder is not None  # transformers would apply one beside a model.
        if may_be_adapter and (adapter := self._files.read_json(_ADAPTER)) is not None:
            raise InputError(
                f"{self.name} is an adapter for {adapter.get('base_model_name_or_path')}: "
                "merge the two with PEFT's merge_and_unload, and name the result"
            )
        if raw is None:
            raise InputError(
                f"{self.name} has no {CONFIG} and no checkpoint: name a model in transformers' format, "
                "or one of megattn's runs or checkpoints"
            )
        return raw

    def published(self) -> dict[str, Any]:
        raw = text = self._raw
        if self.config.transformers is not None:
            found = classes.class_and_config(self.config.transformers, self.config.model_class)[1].get_text_config()
            text = found.to_dict() | {"max_position_embeddings": getattr(found, "max_position_embeddings", None)}
        elif raw["model_type"] != config.OWN_TYPE:
            text = config.text_config(raw).to_dict()
        ids = {key: raw.get(key, text.get(key)) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return {
            "model_type": text["model_type"],
            "max_position_embeddings": text["max_position_embeddings"] or _ANY_LENGTH,
            "token_ids": ids,
            "generation_config": self._files.read_json(GENERATION_CONFIG),
        }
