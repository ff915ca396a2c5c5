"""Turns the user's files into the packed rows that each step trains on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from megattn.common.errors import InputError
from megattn.training.data import corpus, megatron
from megattn.training.data.rows import PackedRows
from megattn.training.data.store import TokenStore, tokenize
from megattn.training.data.tokenizer import Tokenizer, load_tokenizer
from megattn.training.schema import RunConfig


class Data(NamedTuple):
    rows: PackedRows
    held_out: PackedRows
    tokenizer: Tokenizer | None
    vocab_size: int


def load_data(config: RunConfig) -> Data:
    tokenizer = None if config.data.tokenizer is None else load_tokenizer(config.data.tokenizer)
    size = vocab_size(config, tokenizer)
    training, validation = _open_store(config, tokenizer, size).split(config.data.validation_fraction)
    length = config.data.seq_length
    return Data(PackedRows(training, length, config.seed), PackedRows(validation, length, seed=0), tokenizer, size)


def vocab_size(config: RunConfig, tokenizer: Tokenizer | None) -> int:
    least = 0 if tokenizer is None else tokenizer.vocab_size
    size = config.model.vocab_size or least
    if size < least:
        raise InputError(
            f"model.vocab_size {size} is below the {least} tokens of data.tokenizer "
            f"{config.data.tokenizer!r}: raise it, or set it to null"
        )
    return size


def _open_store(config: RunConfig, tokenizer: Tokenizer | None, vocabulary: int) -> TokenStore:
    settings = config.data
    prefixes = megatron.find_prefixes(settings.paths)
    if prefixes:
        separator = settings.separator if tokenizer is None else tokenizer.separator
        assert separator is not None  # the schema asks for one of the two
        return megatron.open_store(prefixes, separator, vocabulary)
    if tokenizer is None:
        raise InputError(
            f"data.path {settings.path} names no Megatron .bin and .idx, and data.tokenizer is null: "
            "set data.path to tokenized data, or set data.tokenizer and data.separator=null to read text"
        )
    return tokenize(corpus.documents(settings, Path(config.output_dir).expanduser()), tokenizer)
