"""Defines what a checkpoint holds: the tensors, the run's progress, and the settings that identify the run."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megattn.common.imports import load_function
from megattn.config.data import MAIN
from megattn.config.schema import RunConfig
from megattn.data.load import ORDER_VERSION, Data
from megattn.data.store import TokenStore
from megattn.layers.config import AttentionConfig
from megattn.models.config import NOT_ARCHITECTURE, ModelConfig, architecture, model_config, plain

SPLIT_KEY = "the version of the validation split"
READING_KEY = "the version of the reading of data files"
FROZEN = "frozen."  # begins the names of the weights of a second model, which is not trained
TEACHER_KEY = "the teacher"  # holds its keys under `model`, and whether it is the origin
_IF_SET = {"train.teacher": None, "train.freeze": None, "train.optimizer": "adamw", "data.pack": True}
# A resumed run may change these settings, because they affect how a step is computed but not its result.
_FREE = set(NOT_ARCHITECTURE) - {"init_from"}
_PAIRS = 1 << 16
_MAPPINGS = (".rope_scaling", ".selector", ".lora")
_BY_DOCUMENT = ".chunk_by_document"  # It was false before it was a key, and means nothing without chunks.


class Progress(NamedTuple):
    """How far a run has got. Together with the seed, this determines every later row and random number."""

    step: int = 0  # steps done
    rows: int = 0  # rows read
    loss: float | None = None  # the last step's loss, by which the run recognises its own metrics


def tensors_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns the weights and optimiser moments by name. They are not copies, so loading into them restores the run."""
    tensors: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        tensors[f"model.{name}"] = parameter
        if parameter.requires_grad:
            tensors |= {f"optimizer.{name}.{key}": x for key, x in optimizer.state[parameter].items() if key != "step"}
    return tensors


def identity_of(config: RunConfig, data: Data) -> dict[str, Any]:
    """Returns the settings that a resumed run must share with the saved run.

    The values make a round trip through JSON, so that they compare equal to those read from a checkpoint.
    """
    model = {name: value for name, value in dataclasses.asdict(config.model).items() if name != "layer_pattern"}
    model["vocab_size"] = data.vocab_size
    identity = {"seed": config.seed, **dict(_leaves(model, "model"))}
    for number, layer in enumerate(config.model.pattern()):
        identity |= _leaves(dataclasses.asdict(layer), f"model.layer_pattern.{number}")
    sets = data.training
    identity |= {
        "the length of model.layer_pattern": len(config.model.pattern()),
        "data.seq_length": config.data.seq_length,
        "data.validation_fraction": config.data.validation_fraction,
        SPLIT_KEY: data.split_version,
        READING_KEY: data.reading,
        "the version of the data order": ORDER_VERSION,
        "data.separator": data.rows.filler,
        "data.add_special_tokens": config.data.add_special_tokens,
    }
    if config.data.has_preferences:
        identity["train.dpo_beta"] = config.train.dpo_beta
    values = config.teacher, config.train.freeze or None, config.train.optimizer, config.data.pack
    identity |= {key: x for (key, usual), x in zip(_IF_SET.items(), values, strict=True) if x != usual}
    if config.data.is_mixed:
        weights = {name: each.weight for name, each in config.data.training_sets().items()}
        identity["data.mix"] = weights
        identity |= {f"data.mix.{name}.path": _summary(rows.store) for name, rows in sets.items()}
    # Every checkpoint has this key, so it also tells the runs of earlier releases from what those could not do.
    identity["data.path"] = (
        f"a mix of {', '.join(f'{name} ({_summary(rows.store)})' for name, rows in sets.items())}"
        if config.data.is_mixed
        else _summary(sets[MAIN].store)
    )
    for name, rows in sets.items():
        identity[f"the checksum of the tokens of {data.sets[name].key}.path"] = f"{rows.store.checksum:08x}"
    for number, layer in enumerate(config.model.pattern()):
        for key in ("mask_mod", "score_mod"):
            if isinstance(reference := getattr(layer, key), str) and reference not in ("alibi", "relative_bias"):
                identity[f"the checksum of the values of {reference} in layer {number}"] = _values_of(
                    load_function(key, reference), key, layer.num_attention_heads, config.data.seq_length
                )
    return dict(json.loads(json.dumps(identity)))


def versions_in(identity: dict[str, Any]) -> tuple[int, int]:
    """Returns the versions of the validation split and of the reading with which a saved run began."""
    return identity.get(SPLIT_KEY, 1), identity.get(READING_KEY, 1)


def _values_of(mod: Callable[..., Any], key: str, heads: int, length: int) -> str | None:
    """Runs a mod on fixed pairs, so that an edit to its file counts only if it changes what the mod computes."""
    if isinstance(mod, nn.Module):  # Its weights are in the checkpoint.
        return None
    count = torch.arange(_PAIRS)
    query = count * 2654435761 % length
    distance = torch.where(count < _PAIRS // 2, count // 8, count * 40503 // 7) * torch.where(count % 8 == 0, -1, 1)
    pairs = [torch.zeros_like(count), count // 3 % heads, query, (query - distance) % length]
    try:
        with torch.no_grad():
            values = torch.as_tensor(mod(*[(count % 81 - 40).double() / 4] * (key == "score_mod"), *pairs))
    except (RuntimeError, IndexError, TypeError, ValueError):  # The layer reports what is wrong with a mod.
        return None
    # Machines differ in the last bits of a function such as tanh, so only a few digits of a weighted sum count.
    total = (values.double().nan_to_num(0, 1e3, -1e3).clamp(-1e3, 1e3).cpu() * (count * 7919 % 1009 - 504)).sum()
    return f"{total:.0f}" if key == "mask_mod" else f"{total:.3g}"


def _summary(store: TokenStore) -> str:
    text = f"{store.size} tokens in documents of checksum {zlib.crc32(store.lengths.astype('<i8').data):08x}"
    if store.answers is not None:
        return f"{text}, with answers of checksum {zlib.crc32(store.answers.astype('<i8').data):08x}"
    return text + ", with data.add_special_tokens" * (store.has_leads or store.opener is not None)


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if name not in _FREE:
            key = f"{prefix}.{name}"
            yield from _leaves(value, key) if isinstance(value, dict) else [(key, value)]


def first_change(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Returns the words "KEY was X, not Y" for the first setting that differs, if one does.

    A release that had no key for a setting of the model ran with that key's default.
    """
    saved, current = (_IF_SET | with_whole_mappings(each) for each in (saved, current))
    if TEACHER_KEY in saved:
        keys = json.loads(json.dumps(architecture(plain(model_config(saved[TEACHER_KEY]["model"])))))
        saved[TEACHER_KEY] = saved[TEACHER_KEY] | {"model": keys}
    added = {key: _default(key) for key in current if key.startswith("model.") and key not in saved}
    for key, then in (saved | added).items():
        if key.endswith(_BY_DOCUMENT) and current.get(key.removesuffix(_BY_DOCUMENT) + ".chunk_size") is None:
            continue
        if (now := current.get(key, None if key.startswith("model.transformers") else then)) != then:
            return f"{key} was {json.dumps(then)}, not {json.dumps(now)}"
    return None


def with_whole_mappings(identity: dict[str, Any]) -> dict[str, Any]:
    """Puts each of `_MAPPINGS` together again. It is recorded as one key if it is None, and else as a key per entry."""
    whole: dict[str, Any] = {}
    for key, value in identity.items():
        owner, _, entry = key.rpartition(".")
        if owner.endswith(_MAPPINGS):
            whole.setdefault(owner, {})[entry] = value
        else:
            whole[key] = value
    return whole


def _default(key: str) -> Any:
    if key.endswith(_BY_DOCUMENT):
        return False
    owner, _, name = key.rpartition(".")
    if owner.startswith("model.transformers"):
        return None
    fields = dataclasses.fields(ModelConfig if owner == "model" else AttentionConfig)
    return next((plain(x.default) for x in fields if x.name == name and x.default is not dataclasses.MISSING), None)
