"""Reads and writes the weights of a class of transformers, under the library's own rules for renaming and fusing."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from megattn.common.errors import InputError
from megattn.integrations.transformers.classes import aliases_in, one_line
from megattn.integrations.transformers.weights import Entry, ModelFiles, check_entry, entries_of, read_entry
from megattn.models.weights import StoredWeights, WeightChunk, row_blocks

_COMPUTED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")  # Old files hold these, and transformers skips them.


class ClassWeights(StoredWeights):
    """Every name and shape is checked at once. A weight that is fused from several tensors is held while it is read."""

    def __init__(self, files: ModelFiles, model: Any, has_towers: bool = False) -> None:
        """With `has_towers` the files may hold further models, as for images, of which this class takes nothing."""
        self.location, self._model, aliases = files.name, model, aliases_in(model)
        state = model.state_dict()
        self.shapes = {name: tuple(x.shape) or (1,) for name, x in state.items() if name not in aliases}
        self._sources: dict[str, Entry | str] = {}  # A name stands for the group that makes this weight.
        self._groups: dict[str, tuple[Any, list[tuple[str, Entry]]]] = {}
        self._fused = functools.lru_cache(1)(lambda group: self._convert(group, read_entry))

        rules = get_model_conversion_mapping(model)
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        skipped = [*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
        computed = dict(model.named_buffers(remove_duplicate=False))
        used, unplaced = set[str](), list[str]()
        for entry in sorted(entries_of(files), key=lambda entry: loading.dot_natural_key(entry.key)):
            name, pattern = loading.rename_source_key(entry.key, renamings, converters, model.base_model_prefix, state)
            if name not in state and entry.key in state:
                name, pattern = entry.key, None
            if name not in state:
                if name not in computed and not any(re.search(each, name) for each in skipped):
                    unplaced.append(entry.key)
                continue
            used.add(_part_of(entry.key))
            check_entry(entry, entry.shape if pattern else tuple(state[name].shape))
            if pattern is not None:
                self._groups.setdefault(name, (by_pattern[pattern], []))[1].append((pattern, entry))
            elif self._sources.setdefault(name, entry) is not entry:
                raise InputError(f"{files.name} holds {name} twice: download the model again")
        for key in (key for key in unplaced if not has_towers or _part_of(key) in used):
            raise InputError(
                f"{files.name} has the tensor {key}, for which {type(model).__name__} has no place: "
                "name a plain causal language model"
            )
        for group, (_, members) in self._groups.items():
            for name, x in self._convert(group, lambda entry: torch.empty(entry.shape, device="meta")).items():
                if name in state:
                    check_entry(members[0][1]._replace(key=name, shape=tuple(x.shape)), tuple(state[name].shape))
                    self._sources[name] = group
        self._join_ties(aliases)
        for name in sorted(self.shapes.keys() - self._sources.keys()):
            raise InputError(f"{files.name} lacks the tensor {name}, which its config.json needs: download it again")

    def _join_ties(self, aliases: dict[str, str]) -> None:
        """A tied weight may be stored under either name, or under both."""
        for alias, first in aliases.items():
            if alias in self._sources and self._sources.setdefault(first, self._sources[alias]) != self._sources[alias]:
                pairs = zip(
                    *(self._chunks(name, first, range(self.shapes[first][0])) for name in (alias, first)), strict=True
                )
                if not all(a.values.equal(b.values) for a, b in pairs):
                    raise InputError(
                        f"the config.json of {self.location} ties {alias} to {first}, but the two differ: "
                        "set tie_word_embeddings to false in it"
                    )

    def _convert(self, group: str, read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        rule, members = self._groups[group]
        rule = copy.deepcopy(rule)
        for pattern, entry in members:
            rule.add_tensor(group, entry.key, pattern, functools.partial(read, entry))
        try:
            made = rule.convert(group, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the tensors of {self.location} do not add up to {group} ({one_line(error)})") from None
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        return self._chunks(name, name, rows)

    def _chunks(self, name: str, like: str, rows: range) -> Iterator[WeightChunk]:
        shape, source = self.shapes[like], self._sources[name]
        for block in row_blocks(range(rows.start, min(rows.stop, shape[0])), shape):
            own = slice(block.start, block.stop)
            values = self._fused(source)[name][own] if isinstance(source, str) else read_entry(source, own)
            yield WeightChunk((block.start, *[0] * len(shape[1:])), values)


def _part_of(key: str) -> str:
    return key.removeprefix("model.").partition(".")[0]
