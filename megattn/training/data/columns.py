"""Decides which of a file's columns are read."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from megattn.training.data.conversations import OTHER_COLUMNS
from megattn.training.data_schema import DataSet


def wanted_of(names: Sequence[str], settings: DataSet, word: str) -> list[str]:
    """Returns the names to read. Raises unless each of the set's columns stands exactly once among `names`.

    A prompt's further columns may be absent, unless some other name looks like theirs.
    """
    further = list(settings.columns)[1:-1]
    for column, key in settings.columns.items():
        if column not in names and (
            column not in further or difflib.get_close_matches(column, set(names) - settings.columns.keys(), 1, 0.75)
        ):
            raise ValueError(f"no {word} {column!r}; set data.{key} to one of {list(names)}{_hint(names, key)}")
        if names.count(column) > 1:
            raise ValueError(f"the {word} {column!r} stands {names.count(column)} times; keep one")
    others = () if not settings.has_conversations else ("tools",) if settings.reading == 1 else OTHER_COLUMNS
    wanted = dict.fromkeys([*settings.columns, *(name for name in others if name not in settings.ignore_columns)])
    return [name for name in wanted if name in names]


def _hint(names: Sequence[str], key: str) -> str:
    if key != "messages_key" and (found := [name for name in ("messages", "conversations") if name in names]):
        return f", or set data.messages_key={found[0]} to train on conversations"
    if key != "prompt_key" and "prompt" in names and "completion" in names:
        return ", or set data.prompt_key=prompt and data.completion_key=completion to train on pairs"
    return ""
