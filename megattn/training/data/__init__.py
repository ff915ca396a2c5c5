"""Turns the user's files into the packed rows that each step trains on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from megattn.common.errors import InputError
from megattn.training.data import corpus, megatron
from megattn.training.data.folders import Ledger
from megattn.training.data.holdout import SPLIT_VERSION, hold_out
from megattn.training.data.rows import PackedRows
from megattn.training.data.store import TokenStore, tokenize
from megattn.training.data.tokenizer import Tokenizer, load_tokenizer
from megattn.training.schema import RunConfig


class Data(NamedTuple):
    rows: PackedRows
    held_out: PackedRows
    tokenizer: Tokenizer | None
    vocab_size: int
    ledger: Ledger
    split_version: int
    remark: str | None  # what the user should know about the validation data


def load_data(config: RunConfig, split_version: int = SPLIT_VERSION) -> Data:
    tokenizer = None if config.data.tokenizer is None else load_tokenizer(config.data.tokenizer)
    size, ledger = vocab_size(config, tokenizer), Ledger()
    fraction, length = config.data.validation_fraction, config.data.seq_length
    training, validation, remark = hold_out(_open_store(config, tokenizer, size, ledger), fraction, split_version)
    if not training.size:
        raise InputError(f"data.validation_fraction {fraction} leaves no token to train on: lower it, or add data")
    rows, held_out = PackedRows(training, length, config.seed), PackedRows(validation, length, seed=0)
    return Data(rows, held_out, tokenizer, size, ledger, split_version, remark)


def vocab_size(config: RunConfig, tokenizer: Tokenizer | None) -> int:
    least = 0 if tokenizer is None else tokenizer.vocab_size
    size = config.model.vocab_size or least
    if size < least:
        raise InputError(
            f"model.vocab_size {size} is below the {least} tokens of data.tokenizer "
            f"{config.data.tokenizer!r}: raise it, or set it to null"
        )
    return size


def _open_store(config: RunConfig, tokenizer: Tokenizer | None, vocabulary: int, ledger: Ledger) -> TokenStore:
    settings = config.data
    prefixes = megatron.find_prefixes(settings.paths)
    if prefixes:
        separator = settings.separator if tokenizer is None else tokenizer.separator
        assert separator is not None  # the schema asks for one of the two
        corpus.refuse_text_key(settings)
        megatron.note_other_files(settings.paths, ledger)
        return megatron.open_store(prefixes, separator, vocabulary, ledger)
    if tokenizer is None:
        raise InputError(
            f"data.path {settings.path} names no Megatron .bin and .idx, and data.tokenizer is null: "
            "set data.path to tokenized data, or set data.tokenizer and data.separator=null to read text"
        )
    return tokenize(corpus.documents(settings, Path(config.output_dir).expanduser(), ledger), tokenizer)
