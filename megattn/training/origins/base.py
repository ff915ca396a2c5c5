"""Defines an origin, which is a model that exists already: its settings, its weights and its tokenizer."""

from __future__ import annotations

import abc
import functools
import zlib
from typing import Any

import torch

from megattn.common.errors import InputError
from megattn.models.config import ModelConfig
from megattn.models.gpt import GPT
from megattn.models.keys import model_config
from megattn.models.weights import FittedWeights, StoredWeights, shapes_of


class Origin(abc.ABC):
    name: str  # For a run this is one checkpoint, so that opening it again gives the same weights.
    keys: dict[str, dict[str, Any]]  # the sections `model` and `data`, with the keys that the origin supplies
    remark: str | None = None  # what the user should know about it

    @functools.cached_property
    def config(self) -> ModelConfig:
        try:
            return model_config(self.keys["model"])
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} has a setting that this megattn cannot use: {error}") from None

    @functools.cached_property
    def weights(self) -> StoredWeights:
        """The weights, whose files have all been found and checked."""
        return self.open_weights()

    def weights_for(self, model: GPT, seed: int = 0) -> StoredWeights:
        def draw(name: str) -> torch.Tensor:
            random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            return model.initial_weight(name, shapes[name], random)

        shapes, new = shapes_of(model), tuple(f"blocks.{n}.attention.indexer." for n in self.new_indexers(model.config))
        fresh = {name: functools.partial(draw, name) for name in shapes if name.startswith(new)}
        return FittedWeights(self.weights, shapes, self.config.tie_embeddings, fresh)

    def new_indexers(self, config: ModelConfig) -> list[int]:
        """Returns the layers that have an indexer in this config, and none in the origin."""
        pairs = enumerate(zip(self.config.layers(), config.layers(), strict=False))
        return [number for number, (old, new) in pairs if new.has_indexer and not old.has_indexer]

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and data that a checkpoint records for resuming. Any other origin has none."""
        return {}

    def other_keys(self) -> dict[str, Any]:
        """Returns the keys outside `model` with which the origin was trained, as far as they are known."""
        return {}

    @abc.abstractmethod
    def published(self) -> dict[str, Any]:
        """Returns what an export passes on, as in a checkpoint's recipe."""

    @abc.abstractmethod
    def open_weights(self) -> StoredWeights: ...

    @abc.abstractmethod
    def packed_tokenizer(self) -> bytes | None:
        """Returns the origin's own copy of its tokenizer, or None if the tokenizer is to be loaded by its name."""
