"""A Hugging Face model as the pretrained model of a run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from megattn.checkpoint.pretrained import Pretrained
from megattn.common.errors import InputError
from megattn.integrations.transformers import config, weights
from megattn.integrations.transformers.config import with_saved_swap
from megattn.integrations.transformers.weights import CONFIG, GENERATION_CONFIG, ModelFiles, SafetensorsWeights
from megattn.models.gpt import GPT
from megattn.models.weights import StoredWeights, shapes_of

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_ADAPTER = "adapter_config.json"


class HubModel(Pretrained):
    def __init__(self, name: str) -> None:
        self.name, self._files = name, ModelFiles(name)
        self._raw = self._read_config()
        try:
            model = with_saved_swap(config.model_keys(self._raw), self._raw)
        except InputError as error:
            raise InputError(f"{name} cannot be used: {error}") from None
        self.keys = {"model": model, "data": {"tokenizer": name, "separator": None, "add_special_tokens": True}}
        if self._raw["model_type"] == "gemma3":
            self.remark = "Only its language model is used, and its image encoder is left out"

    def open_weights(self) -> StoredWeights:
        with torch.device("meta"):
            shapes = shapes_of(GPT(self.config, self.keys["model"]["vocab_size"]))
        if self._raw["model_type"] == config.OWN_TYPE:
            sources = {name: weights.own_sources_of(name, shape) for name, shape in shapes.items()}
        else:
            sources = {name: weights.sources_of(name, shape, self.config) for name, shape in shapes.items()}
        return SafetensorsWeights(self._files, shapes, sources)

    def packed_tokenizer(self) -> None:
        # Without these files, transformers makes up a tokenizer that knows only the special tokens.
        if not any(map(self._files.find, _VOCABULARIES)):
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
        raw, is_own = self._raw, self._raw["model_type"] == config.OWN_TYPE
        text = raw if is_own else config.text_config(raw).to_dict()
        ids = {key: raw.get(key, text.get(key)) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return {
            "model_type": text["model_type"],
            "max_position_embeddings": text["max_position_embeddings"],
            "token_ids": ids,
            "generation_config": self._files.read_json(GENERATION_CONFIG),
        }
