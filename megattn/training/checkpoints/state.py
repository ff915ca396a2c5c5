"""Defines what a checkpoint holds: the tensors, the run's progress, and the settings that identify the run."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megattn.models.keys import NOT_ARCHITECTURE
from megattn.training.data import ORDER_VERSION, Data
from megattn.training.data.store import TokenStore
from megattn.training.data_schema import MAIN
from megattn.training.schema import RunConfig

SPLIT_KEY = "the version of the validation split"
MOMENTS = ("exp_avg", "exp_avg_sq")
# A resumed run may change these settings, because they affect how a step is computed but not its result.
_FREE = set(NOT_ARCHITECTURE) - {"init_from"}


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
        tensors |= {f"optimizer.{name}.{moment}": optimizer.state[parameter][moment] for moment in MOMENTS}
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
        "the version of the data order": ORDER_VERSION,
        "data.separator": data.rows.filler,
        "data.add_special_tokens": config.data.add_special_tokens,
    }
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
    return dict(json.loads(json.dumps(identity)))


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
