"""Opens one data set of a run as tokens, from Megatron's files or through the token cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megattn.common.errors import InputError
from megattn.training.data import megatron
from megattn.training.data.cache import TokenCache
from megattn.training.data.corpus import Corpus, CorpusFile, refuse_column_keys
from megattn.training.data.folders import Ledger
from megattn.training.data.store import JoinedTokens, TokenStore, empty_corpus
from megattn.training.data.tokenizer import Tokenizer, opening
from megattn.training.data_schema import DataSet
from megattn.training.schema import RunConfig

_SAMPLED = 64  # the documents of Megatron data that are asked whether they start with a begin-of-text token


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
