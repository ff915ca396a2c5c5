"""Defines the keys of a training config under `data`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any

from megattn.common.errors import suggest
from megattn.common.fields import Checked, Name, Natural, Positive, Rate, Rule
from megattn.masks.base import MAX_LENGTH

MAIN = "held_out"  # the name of the set that `data.path` gives, under which its validation loss is logged
_Length = Annotated[int, Rule(lambda x: 1 <= x <= MAX_LENGTH, f"an integer from 1 to {MAX_LENGTH}")]
_Names = Annotated[tuple[Name, ...], Rule(bool, "a non-empty list of them")]
_COLUMN_KEYS = ("text_key", "messages_key", "prompt_key", "completion_key", "chosen_key", "rejected_key")
_SET_KEYS = ("split", "subset", "control_tokens", "ignore_columns", "chat_template")
READING_VERSION = 2  # A checkpoint records it. It must rise if the same files ever give other tokens.
_SET_NAME = re.compile(r"[\w-]+")


@dataclass(frozen=True)
class DataSet(Checked):
    """One corpus: where its files are, and which of their columns hold the documents."""

    path: Name | _Names | None = None
    text_key: Name = "text"
    messages_key: Name | None = None
    prompt_key: Name | _Names | None = None
    completion_key: Name | None = None
    weight: Positive = 1.0
    split: Name | None = None
    subset: Name | None = None
    control_tokens: bool = False
    ignore_columns: tuple[Name, ...] = ()
    chosen_key: Name | None = None
    rejected_key: Name | None = None
    chat_template: bool = True
    reading: int = READING_VERSION  # This is no key. A resumed run keeps the version that it began with.

    def __post_init__(self) -> None:
        super().__post_init__()
        answers = ("chosen_key", "rejected_key")
        for one, other in (answers, *[("prompt_key", "completion_key")] * (not self.has_preferences)):
            if (getattr(self, one) is None) != (getattr(self, other) is None):
                raise ValueError(
                    f"{one} is {getattr(self, one)!r} and {other} is {getattr(self, other)!r}: set both, or neither"
                )
        if self.has_preferences and len(self.columns) < len(_as_tuple(self.prompt_key)) + 2:
            raise ValueError(f"chosen_key, rejected_key and prompt_key must name different columns, got {self.columns}")
        if not (self.chat_template or self.prompt_key or self.has_preferences):
            raise ValueError("chat_template is false, which is for pairs of texts: set prompt_key, or leave it true")
        exclusive = (
            ("text_key", "messages_key", "completion_key", "chosen_key") if self.has_preferences else _COLUMN_KEYS[:3]
        )
        given = [key for key in exclusive if getattr(self, key) != getattr(DataSet, key)]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both say what a document is: remove one")
        if self.path is None and (self.split or self.subset):
            raise ValueError(f"{'split' if self.split else 'subset'} is set, but no path is: name the data set")
        if self.has_conversations and self.path is None:
            raise ValueError(f"{given[0]} is set, but no path is: name the files that hold the conversations")

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def has_conversations(self) -> bool:
        """Whether the documents are conversations, prompt-completion pairs or preferences."""
        return self.messages_key is not None or self.prompt_key is not None or self.has_preferences

    @property
    def has_preferences(self) -> bool:
        return self.chosen_key is not None

    @property
    def further_columns(self) -> tuple[str, ...]:
        """The prompt's columns after its first, which a record may lack."""
        return _as_tuple(self.prompt_key)[1:]

    @property
    def has_control_tokens(self) -> bool:
        """Whether the characters of a control token in a text stand for that token."""
        return self.control_tokens or self.reading == 1

    @property
    def columns(self) -> dict[str, str]:
        """The columns that every record must have, each with the key that names it."""
        if self.messages_key is not None:
            return {self.messages_key: "messages_key"}
        answers = {column: key for key in _COLUMN_KEYS[3:] if (column := getattr(self, key)) is not None}
        return dict.fromkeys(_as_tuple(self.prompt_key), "prompt_key") | answers or {self.text_key: "text_key"}


@dataclass(frozen=True)
class DataConfig(Checked):
    path: Name | _Names | None = None  # None trains on `mix`, or else on Python's standard library
    text_key: Name = "text"
    tokenizer: Name | None = "bytes"  # None is allowed only with Megatron data, which is already tokenized
    separator: Natural | None = None  # the end-of-document token, needed only when there is no tokenizer
    seq_length: _Length = 1024
    validation_fraction: Rate = 0.02
    add_special_tokens: bool = False  # a document starts as transformers encodes it, and not with a separator
    messages_key: Name | None = None
    prompt_key: Name | _Names | None = None  # several columns are joined by blank lines
    completion_key: Name | None = None
    mix: dict[str, Any] | None = None  # data sets by name, each with a weight
    validation: dict[str, Any] | None = None  # data sets by name
    cache_dir: Name | None = None  # a folder or an fsspec URL for the tokens; None is the user's cache folder
    split: Name | None = None  # of a data set that has several; None is train
    subset: Name | None = None  # what `datasets` calls a configuration
    control_tokens: bool = False  # The texts are rendered already, so a control token's characters stand for it.
    ignore_columns: tuple[Name, ...] = ()  # that would otherwise be used or refused, such as system
    cache_size_gb: Positive = 100.0  # of the tokens that no run is using
    chosen_key: Name | None = None  # With these two, the run is DPO.
    rejected_key: Name | None = None
    chat_template: bool = True  # False joins a prompt and its answer as they are.
    pack: bool = True  # False gives each document a row of its own.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_mixed and self.path is not None:
            raise ValueError(f"path is {self.path}, but data.mix also names the training data: set data.path=null")
        if self.is_mixed and (self.split or self.subset):
            raise ValueError(f"{'split' if self.split else 'subset'} is for data.path: give it to a set of data.mix")
        if both := sorted(self.training_sets().keys() & self.validation_sets().keys()):
            raise ValueError(f"validation.{both[0]} has the name of a training set's held-out part: rename it")
        sets = self.training_sets() | self.validation_sets()
        if self.has_preferences != (alike := all(x.has_preferences for x in sets.values())):
            other = next(name for name, x in sets.items() if x.has_preferences == alike)
            raise ValueError(f"chosen_key is set for some sets, but not for {other}: DPO needs preferences in each")

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def is_mixed(self) -> bool:
        return any(entry is not None for entry in (self.mix or {}).values())

    @property
    def has_conversations(self) -> bool:
        """Whether any of the training data is conversations or prompt-completion pairs."""
        return any(each.has_conversations for each in self.training_sets().values())

    @property
    def has_preferences(self) -> bool:
        return any(each.has_preferences for each in (self.training_sets() | self.validation_sets()).values())

    def training_sets(self) -> dict[str, DataSet]:
        if self.is_mixed:
            return self._sets("mix", ("path", "weight", *_COLUMN_KEYS, *_SET_KEYS))
        return {MAIN: DataSet(self.path, **self._values(*_COLUMN_KEYS, *_SET_KEYS))}

    def validation_sets(self) -> dict[str, DataSet]:
        return self._sets("validation", ("path", *_COLUMN_KEYS, *_SET_KEYS))

    def _values(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def _sets(self, section: str, keys: tuple[str, ...]) -> dict[str, DataSet]:
        """Returns the sets in the order of their names, so that their order in the config makes no difference."""
        sets = {}
        for name, entry in (getattr(self, section) or {}).items():
            if not isinstance(name, str) or not _SET_NAME.fullmatch(name) or name in keys[: -len(_SET_KEYS)]:
                raise ValueError(
                    f"{section} has an entry called {name!r}: give each set a name of letters, digits, _ and -, "
                    f"as in data.{section}.books.path=books/"
                )
            if entry is None:  # This is how a config removes a set of the config that it extends.
                continue
            entry = entry if isinstance(entry, dict) else {"path": entry}
            if unknown := [key for key in entry if key not in keys]:
                raise ValueError(f"{section}.{name}.{unknown[0]} is an unknown key; {suggest(str(unknown[0]), keys)}")
            for key in ("path", "weight"):
                if key in keys and entry.get(key) is None:
                    raise ValueError(f"{section}.{name}.{key} is required: set it")
            try:
                inherited = self._values(*(() if entry.keys() & _COLUMN_KEYS else _COLUMN_KEYS), *_SET_KEYS[2:])
                sets[name] = DataSet(**inherited | entry)
            except ValueError as error:
                raise ValueError(f"{section}.{name}.{error}") from None
        return dict(sorted(sets.items()))


def _as_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()
