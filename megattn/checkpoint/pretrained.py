"""What a run can start from: a pretrained model's settings, its weights, and its tokenizer packed as one file."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import io
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megattn.common.errors import InputError, writing
from megattn.config.schema import RunConfig
from megattn.integrations.lora import first_adapter
from megattn.layers.config import AttentionConfig
from megattn.models.base import Model
from megattn.models.config import ModelConfig, model_config
from megattn.models.gpt import GPT
from megattn.models.weights import FittedWeights, StoredWeights, base_name, is_adapter, shapes_of


class Pretrained(abc.ABC):
    name: str  # For a run this is one checkpoint, so that opening it again gives the same weights.
    keys: dict[str, dict[str, Any]]  # the sections `model` and `data`, with the keys that the pretrained model supplies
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

    def weights_for(self, model: Model, seed: int = 0) -> StoredWeights:
        def draw(name: str) -> torch.Tensor:
            random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            first = model.initial_weight if isinstance(model, GPT) and not is_adapter(name) else first_adapter
            return first(name, shapes[name], random)

        shapes, new = shapes_of(model), tuple(f"blocks.{n}.attention.indexer." for n in self.new_indexers(model.config))
        added = [name for name in shapes if name.startswith(new) or (is_adapter(name) and self.config.lora is None)]
        fresh = {name: functools.partial(draw, name) for name in added}
        for number, (old, groups) in self.pooled(model.config).items():
            for name in shapes:
                if base_name(name).rpartition(".")[0] == f"blocks.{number}.attention.linear_qkv":
                    fresh[name] = functools.partial(self._pooled_weight, base_name(name), old, groups)
        return FittedWeights(self.weights, shapes, self.config.tie_embeddings, fresh)

    def pooled(self, config: ModelConfig) -> dict[int, tuple[AttentionConfig, int]]:
        """Returns the layers that have fewer KV heads in this config, with their old settings and their new number."""
        pairs = enumerate(zip(self.config.layers(), config.layers(), strict=False))
        return {number: (old, new.kv_heads) for number, (old, new) in pairs if new.kv_heads < old.kv_heads}

    def _pooled_weight(self, name: str, old: AttentionConfig, groups: int) -> torch.Tensor:
        """Neighbouring KV heads become their mean (Ainslie et al., 2023). Each query head keeps its place."""
        weight, each = self.weights.read(name), old.num_attention_heads // old.kv_heads
        heads = weight.unflatten(0, (groups, old.kv_heads // groups, -1, old.head_size))
        queries = [part.flatten(1, 2) for part in heads[:, :, : -old.kv_projections].split(each, 2)]  # and any gates
        return torch.cat([*queries, heads[:, :, -old.kv_projections :].mean(1)], 1).flatten(0, 2)

    def new_indexers(self, config: ModelConfig) -> list[int]:
        """Returns the layers that have an indexer in this config, and none in the pretrained model."""
        pairs = enumerate(zip(self.config.layers(), config.layers(), strict=False))
        return [number for number, (old, new) in pairs if new.has_indexer and not old.has_indexer]

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and data that a checkpoint records for resuming. Any other pretrained model has none."""
        return {}

    @property
    def has_tokenizer(self) -> bool:
        return self.keys["data"]["tokenizer"] is not None

    @property
    def origin(self) -> str | None:
        """The model from which this one's run started, if that is known."""
        return None

    def other_keys(self) -> dict[str, Any]:
        """Returns the keys outside `model` with which the pretrained model was trained, as far as they are known."""
        return {}

    @abc.abstractmethod
    def published(self) -> dict[str, Any]:
        """Returns what an export passes on, as in a checkpoint's recipe."""

    @abc.abstractmethod
    def open_weights(self) -> StoredWeights: ...

    @abc.abstractmethod
    def packed_tokenizer(self) -> bytes | None:
        """Returns the model's own copy of its tokenizer, or None if that is to be loaded by its name."""


def has_tokenizer_files(name: str | None) -> bool:
    return name not in (None, "bytes")


def load_hf_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    return AutoTokenizer.from_pretrained(str(folder) if folder.exists() else name, trust_remote_code=False)


def pack_tokenizer(name: str) -> bytes:
    tokenizer, content = load_hf_tokenizer(name), io.BytesIO()
    with _scratch() as folder, zipfile.ZipFile(content, "w") as archive:
        with writing(folder, "TMPDIR"):
            tokenizer.save_pretrained(folder)
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # It has no date, so the bytes repeat.
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


@contextlib.contextmanager
def unpacked(content: bytes) -> Iterator[str]:
    """Yields a temporary folder from which the packed tokenizer loads."""
    with _scratch() as folder:
        with writing(folder, "TMPDIR"), zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.extractall(folder)
        yield str(folder)


@contextlib.contextmanager
def using_tokenizer(content: bytes | None, config: RunConfig) -> Iterator[RunConfig]:
    """Yields the config with the packed tokenizer, if there is one, as its `data.tokenizer`."""
    if content is None:
        yield config
        return
    with unpacked(content) as folder:
        yield dataclasses.replace(config, data=dataclasses.replace(config.data, tokenizer=folder))


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="megattn-tokenizer-") as folder:
        yield Path(folder)


def published_for(pretrained: Pretrained, tokenizer: str | None) -> dict[str, Any]:
    """Returns what the pretrained model passes on. Its token ids mean nothing to another tokenizer."""
    is_same = tokenizer in (None, pretrained.keys["data"]["tokenizer"])
    dropped = () if is_same else ("token_ids", "generation_config")
    return {key: value for key, value in pretrained.published().items() if key not in dropped}


def packed_tokenizer(pretrained: Pretrained, config: RunConfig) -> bytes | None:
    """Returns the pretrained model's own copy of the tokenizer, unless the user has named another."""
    return pretrained.packed_tokenizer() if config.data.tokenizer == pretrained.keys["data"]["tokenizer"] else None
