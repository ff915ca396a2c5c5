"""Opens a run's data sets as tokens, and turns them into the packed rows that each step trains on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megattn.common.errors import InputError
from megattn.config.data import MAIN, READING_VERSION, DataConfig, DataSet
from megattn.config.schema import RunConfig
from megattn.data import megatron
from megattn.data.cache import TokenCache
from megattn.data.corpus import Corpus, CorpusFile, refuse_column_keys
from megattn.data.files import Ledger
from megattn.data.rows import LoneRows, MixedRows, PackedRows, PreferenceRows, Rows, SetRows, WholeRows
from megattn.data.store import JoinedTokens, TokenStore, empty_corpus
from megattn.data.tokenizer import Tokenizer, load_tokenizer, opening
from megattn.data.validation import SPLIT_VERSION, Trained, hold_out, with_split

_SAMPLED = 64  # the documents of Megatron data that are asked whether they start with a begin-of-text token
# A checkpoint records this version. It must rise if a mix's turns or the packing of conversations ever change.
ORDER_VERSION = 1


class SetOpener:
    """Making one checks the set's files and columns. Only `open` tokenizes, so all sets can be checked first.

    `key` is the set's place in the config, such as `data` or `data.mix.books`.
    """

    def __init__(
        self,
        key: str,
        settings: DataSet,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        ledger: Ledger,
        resuming: bool,
    ) -> None:
        self.key, self.settings, self.too_long = key, settings, np.zeros(0, np.int64)
        self._data, self._tokenizer, self._ledger = config.data, tokenizer, ledger
        is_training = not key.startswith("data.validation.")
        with self.naming():
            self._prefixes = megatron.find_prefixes(settings.paths)
            if self._prefixes:
                refuse_column_keys(settings)
                if settings.split or settings.subset:
                    raise InputError(
                        "data.split and data.subset are not for Megatron data: name its files in data.path"
                    )
                megatron.note_other_files(settings.paths, ledger, resuming)
            elif tokenizer is None:
                raise InputError(
                    f"data.path {settings.path} names no Megatron .bin and .idx, and data.tokenizer is null: "
                    "set data.path to tokenized data, or set data.tokenizer and data.separator=null to read text"
                )
            else:
                self._corpus = Corpus(settings, Path(config.output_dir).expanduser(), ledger, resuming, is_training)
                self._cache = TokenCache(config.data.cache_dir, tokenizer, config.data.cache_size_gb * 1e9)
                self._cache.check(self._corpus)

    def open(self, vocab_size: int) -> TokenStore:
        with self.naming():
            return self._megatron(vocab_size) if self._prefixes else self._cached(self._corpus.files)

    def open_validation_split(self) -> TokenStore | None:
        with self.naming():
            return None if self._prefixes or not self._corpus.held_out else self._cached(self._corpus.held_out)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Makes errors name this set's own keys. They are worded for the set that `data.path` gives."""
        try:
            yield
        except InputError as error:
            raise InputError(
                re.sub(r"(?<![\w./-])data\.(path|\w+_key|split|subset)\b", rf"{self.key}.\1", str(error))
            ) from None

    def _cached(self, sources: list[CorpusFile]) -> TokenStore:
        assert self._tokenizer is not None
        files, hold = self._cache.tokens(self._corpus, sources)
        tokens = JoinedTokens([(file.path, file.dtype, int(file.sizes.sum())) for file in files], hold)
        sizes = np.concatenate([file.sizes for file in files])
        checksum = functools.reduce(lambda before, file: file.crc32(before), files, 0)
        store = TokenStore(tokens, sizes.cumsum() - sizes, sizes, self._tokenizer.separator, checksum=checksum)
        if self.settings.has_conversations:
            signed = np.concatenate([file.answers for file in files])
            answers, groups = np.maximum(signed, ~signed), (signed >= 0).cumsum() if (signed < 0).any() else None
            store = dataclasses.replace(store, answers=answers, groups=groups)
            store = self._fitting(store.select(answers > 0).with_leads())
        elif self._tokenizer.add_special_tokens:
            store = store.with_leads()
        if not store.size:
            found = next((held for file in files for held in file.contents if held), None)
            raise InputError(f"{empty_corpus()}. Its first file gave {found}") if found else empty_corpus()
        return store

    def _fitting(self, store: TokenStore) -> TokenStore:
        if not store.size:
            raise InputError(
                f"data.path {self.settings.path} holds no conversation with an answer: check that the answers have "
                "the role assistant, and are not empty"
            )
        fits = store.lengths <= self._data.seq_length
        if not fits.any():
            raise InputError(
                f"no conversation of data.path {self.settings.path} fits data.seq_length {self._data.seq_length}: "
                f"raise that; the shortest needs {store.lengths.min():,}, and the longest {store.lengths.max():,}"
            )
        self.too_long = np.r_[self.too_long, store.lengths[~fits]]
        return store.select(fits)

    def _megatron(self, vocab_size: int) -> TokenStore:
        tokenizer = self._tokenizer
        separator = self._data.separator if tokenizer is None else tokenizer.separator
        assert separator is not None  # the schema asks for one of the two
        store = megatron.open_store(self._prefixes, separator, vocab_size, self._ledger)
        if not (self._data.add_special_tokens if tokenizer is None else tokenizer.add_special_tokens):
            return store
        if tokenizer is None or not (begin := opening(tokenizer)):
            return store.with_leads()
        has_it = store.tokens.take(store.starts[:: -(-len(store.starts) // _SAMPLED)]) == begin[0]
        if has_it.any() and not has_it.all():
            raise InputError(
                f"only some documents of data.path {self.settings.path} start with the begin-of-text token {begin[0]}: "
                "tokenize them all in the same way, or make them separate sets of data.mix"
            )
        return store.with_leads() if has_it.all() else dataclasses.replace(store, opener=begin[0])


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
        rows = None if kept is None else _rows(kept, settings, config.seed)
        sets[name] = LoadedSet(opener.key, rows, _rows(unseen, settings, 0), remarks, opener.too_long)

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


def _rows(store: TokenStore, settings: DataConfig, seed: int) -> SetRows:
    if store.answers is None:
        return (PackedRows if settings.pack else LoneRows)(store, settings.seq_length, seed)
    return (PreferenceRows if settings.has_preferences else WholeRows)(store, settings.seq_length, seed, settings.pack)
