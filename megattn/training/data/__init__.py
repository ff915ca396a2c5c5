"""Turns the user's files into the packed rows that each step trains on."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megattn.common.errors import InputError
from megattn.training.data.folders import Ledger
from megattn.training.data.holdout import SPLIT_VERSION, Trained, hold_out, with_split
from megattn.training.data.mix import MixedRows
from megattn.training.data.rows import PackedRows, Rows, SetRows
from megattn.training.data.sets import SetOpener
from megattn.training.data.store import TokenStore
from megattn.training.data.tokenizer import Tokenizer, load_tokenizer
from megattn.training.data.whole_rows import WholeRows
from megattn.training.data_schema import MAIN, READING_VERSION
from megattn.training.schema import RunConfig

# A checkpoint records this version. It must rise if a mix's turns or the packing of conversations ever change.
ORDER_VERSION = 1


class LoadedSet(NamedTuple):
    key: str  # the set's place in the config
    training: SetRows | None  # None for a set of `data.validation`
    validation: SetRows  # It may have no rows.
    remarks: list[str]  # what the user should know about the validation data
    too_long: np.ndarray  # the lengths of the conversations that fit no row


class Data(NamedTuple):
    rows: Rows
    held_out: SetRows  # the first validation set; it is empty only if there is none
    tokenizer: Tokenizer | None
    vocab_size: int
    ledger: Ledger
    split_version: int
    reading: int  # the version of the rules by which files became tokens
    sets: dict[str, LoadedSet]

    @property
    def training(self) -> dict[str, SetRows]:
        return {name: each.training for name, each in self.sets.items() if each.training is not None}

    @property
    def validation(self) -> dict[str, SetRows]:
        return {name: each.validation for name, each in self.sets.items() if each.validation.per_epoch}


def load_data(config: RunConfig, split_version: int | None = None, reading: int = READING_VERSION) -> Data:
    """A resumed run passes the versions of the validation split and of the reading that it began with."""
    settings, version, ledger = config.data, split_version or SPLIT_VERSION, Ledger()
    tokenizer = None if settings.tokenizer is None else load_tokenizer(settings.tokenizer, settings.add_special_tokens)
    size, training = vocab_size(config, tokenizer), settings.training_sets()
    keys = {name: f"data.mix.{name}" if settings.is_mixed else "data" for name in training}
    every = {name: replace(x, reading=reading) for name, x in (training | settings.validation_sets()).items()}
    openers = {
        name: SetOpener(keys.get(name, f"data.validation.{name}"), each, config, tokenizer, ledger, bool(split_version))
        for name, each in every.items()
    }

    splits, trained, sets = {}, {}, {}
    for name in training:
        store, own = openers[name].open(size), openers[name].open_validation_split()
        splits[name] = hold_out(store, settings.validation_fraction, version) if own is None else with_split(store, own)
        if settings.validation_sets() or (len(training) > 1 and settings.validation_fraction):
            trained[name] = Trained(store, splits[name].training)
    for name, opener in openers.items():
        kept, held, remark = splits[name] if name in splits else (None, opener.open(size), None)
        if kept is not None and not kept.size:
            raise InputError(
                f"data.validation_fraction {settings.validation_fraction} leaves no token of {opener.key}.path to "
                "train on: lower it, or add data"
            )
        unseen, remarks = held, [] if remark is None else [remark]
        for other in trained.keys() - {name}:
            unseen = trained[other].removed_from(unseen)
        if kept is None and not unseen.size:
            raise InputError(
                f"every document of {opener.key}.path {opener.settings.path} is also trained on: "
                "keep its files out of the training data"
            )
        if copies := len(held.starts) - len(unseen.starts):
            remarks.append(f"{copies:,} documents are not validated on, because another set trains on copies of them")
        rows = None if kept is None else _rows(kept, settings.seq_length, config.seed)
        sets[name] = LoadedSet(opener.key, rows, _rows(unseen, settings.seq_length, 0), remarks, opener.too_long)

    parts = {name: each.training for name, each in sets.items() if each.training is not None}
    mixed = MixedRows(parts, {name: training[name].weight for name in parts}) if settings.is_mixed else parts[MAIN]
    held_out = max((each.validation for each in sets.values()), key=lambda each: bool(each.per_epoch))
    return Data(mixed, held_out, tokenizer, size, ledger, version, reading, sets)


def vocab_size(config: RunConfig, tokenizer: Tokenizer | None) -> int:
    least = 0 if tokenizer is None else tokenizer.vocab_size
    size = config.model.vocab_size or least
    if size < least:
        raise InputError(
            f"model.vocab_size {size} is below the {least} tokens of data.tokenizer {config.data.tokenizer!r}: "
            f"set model.vocab_size={least}, or choose the model's own tokenizer"
        )
    return size


def _rows(store: TokenStore, length: int, seed: int) -> SetRows:
    return (PackedRows if store.answers is None else WholeRows)(store, length, seed)
