"""The lines with which a run starts: its model, its back end, its files, its documents and its tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import torch

from megattn.backends import dispatch
from megattn.config.schema import RunConfig
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.data.load import Data, LoadedSet
from megattn.data.rows import LoneRows, PreferenceRows
from megattn.hardware.compiler_flags import VARIABLE
from megattn.hardware.devices import tpu_chip
from megattn.layers.config import AttentionConfig
from megattn.models.base import Model
from megattn.parallel import split_of
from megattn.training.runtimes.base import Runtime

_FILES_SHOWN = 20  # This limits only the files that were read. Every file that was left out is named.


def overview(model: Model, data: Data, runtime: Runtime) -> Iterator[str]:
    trained, frozen = (sum(p.numel() for p in model.parameters() if p.requires_grad == x) for x in (True, False))
    yield f"Training {trained:,} parameters on {runtime}" + f", beside {frozen:,} frozen ones" * bool(frozen)
    if (facts := getattr(model, "facts", None)) is not None:
        yield f"The model is {facts.name}, with megattn's attention in {len(facts.layers)} layers"
        if facts.leak is not None:
            yield f"Each document gets a row of its own, because {facts.leak}"
    if model.has_routers:
        weight = runtime.config.train.balancing_weight
        yield f"The experts' balancing loss has the weight {model.balancing_weight if weight is None else weight:g}"
    yield from dict.fromkeys(f"Attention back end: {_backend(layer, runtime)}" for layer in model.config.pattern())
    if tpu_chip(runtime.device.type) is not None:
        yield f"Compiler flags: {os.environ.get(VARIABLE) or 'none'}"
    elif runtime.config.train.compiler_flags:
        yield "train.compiler_flags are for the TPU compiler, which this run does not use"
    yield from data_lines(data, runtime.config)


def data_lines(data: Data, config: RunConfig) -> Iterator[str]:
    read = data.ledger.read
    yield from (f"Read {path}: {contents}" for path, contents in read[:_FILES_SHOWN])
    if len(read) > _FILES_SHOWN:
        yield f"Read {len(read) - _FILES_SHOWN:,} more files, which makes {len(read):,}"
    was_read = {path for path, _ in read}  # A file that its folder leaves out may also be named by itself.
    yield from (f"Left out {path}: {why}" for path, why in data.ledger.left_out.items() if path not in was_read)

    weights = {name: each.weight for name, each in config.data.training_sets().items()}
    for name, each in data.sets.items():
        lines = list(_describe(each))
        if name in weights and config.data.is_mixed and each.training is not None:
            share, settings = weights[name] / sum(weights.values()), config.train
            epochs = _epochs(data, weights, name, settings.steps * settings.batch_size)
            lines.insert(1, f"{share:.1%} of the mix's tokens, which makes {epochs:,.2f} epochs in this run")
        yield from (line if each.key == "data" else f"{each.key}: {line}" for line in lines)
    if config.data.has_conversations and data.tokenizer is not None and data.tokenizer.template is None:
        yield "The tokenizer has no chat template, so each completion follows its prompt directly"
    elif any(x.has_preferences and x.prompt_key and x.chat_template for x in config.data.training_sets().values()):
        yield "The chat template writes each prompt and answer. To join texts directly, set data.chat_template=false"


def _describe(loaded: LoadedSet) -> Iterator[str]:
    held, rows = loaded.validation.store, loaded.training or loaded.validation
    what = "documents" if held.answers is None else "pairs" if isinstance(rows, PreferenceRows) else "conversations"
    if loaded.training is None:
        yield f"{held.size:,} tokens to validate on, in {len(held.starts):,} {what}"
    else:
        yield (
            f"{rows.store.size:,} tokens to train on, and {held.size:,} held out, "
            f"in {len(rows.store.starts):,} and {len(held.starts):,} {what}"
        )
    padding = 1 - rows.store.size / max(rows.per_epoch * rows.length, 1)
    if isinstance(rows, LoneRows):
        yield (
            f"The documents fill {rows.per_epoch:,} rows, with {padding:.1%} padding, which takes as long as text. "
            "A shorter data.seq_length wastes less"
        )
    if rows.store.answers is not None:
        yield (
            f"{rows.store.answers.sum():,} tokens are answers, which have a loss. "
            f"The {what} fill {rows.per_epoch:,} rows, with {padding:.1%} padding"
        )
    if (groups := rows.store.groups) is not None:
        yield (
            "The chat template writes an answer differently once others follow it, so such an answer counts as a "
            f"conversation of its own. They come from {len(np.unique(groups)):,} records"
        )
    if len(loaded.too_long):
        yield (
            f"Left out {len(loaded.too_long):,} {what} of {loaded.too_long.sum():,} tokens that are longer than "
            f"data.seq_length {rows.length:,}. The longest needs {loaded.too_long.max():,}"
        )
    yield from loaded.remarks


def _epochs(data: Data, weights: dict[str, float], name: str, total_rows: int) -> float:
    """Returns how often a run of that many rows goes through one set of its mix."""
    rows_per_token = sum(weights[each] * rows.per_epoch / rows.store.size for each, rows in data.training.items())
    return total_rows / rows_per_token * weights[name] / data.training[name].store.size


def _backend(config: AttentionConfig, runtime: Runtime) -> str:
    """Returns the back end that the layer trains with. For `auto`, it asks about a call like the layer's own."""
    if config.backend != "auto":
        return config.backend
    settings = Settings(
        config.build_mask(),
        softcap=config.softcap,
        dropout=config.attention_dropout,
        needs_lse=config.learnable_sinks,
        tiling=config.tiling,
        split=None if runtime.sharding is None else split_of(runtime.sharding),
    )
    shape = 1, config.num_attention_heads, runtime.config.data.seq_length
    q, v = (
        torch.empty(*shape, size, device="meta", requires_grad=True) for size in (config.head_size, config.value_size)
    )
    chosen = dispatch.explain(Call(settings, Operands(q, q, v)), runtime.device.type)
    return f"{chosen.backend}, which auto takes because {chosen.reason}"
