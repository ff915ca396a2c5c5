"""Compares the settings that a checkpoint recorded with those of the run that would resume from it."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from megattn.layers.config import AttentionConfig
from megattn.models.config import ModelConfig
from megattn.models.keys import plain

_MAPPINGS = (".rope_scaling", ".selector")
_BY_DOCUMENT = ".chunk_by_document"  # It was false before it was a key, and means nothing without chunks.


def first_change(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Returns the words "KEY was X, not Y" for the first setting that differs, if one does.

    A release that had no key for a setting of the model ran with that key's default.
    """
    saved, current = with_whole_mappings(saved), with_whole_mappings(current)
    added = {key: _default(key) for key in current if key.startswith("model.") and key not in saved}
    for key, then in (saved | added).items():
        if key.endswith(_BY_DOCUMENT) and current.get(key.removesuffix(_BY_DOCUMENT) + ".chunk_size") is None:
            continue
        if (now := current.get(key, then)) != then:
            return f"{key} was {json.dumps(then)}, not {json.dumps(now)}"
    return None


def with_whole_mappings(identity: dict[str, Any]) -> dict[str, Any]:
    """Puts each of `_MAPPINGS` together again. It is recorded as one key if it is None, and else as a key per entry."""
    whole: dict[str, Any] = {}
    for key, value in identity.items():
        owner, _, entry = key.rpartition(".")
        if owner.endswith(_MAPPINGS):
            whole.setdefault(owner, {})[entry] = value
        else:
            whole[key] = value
    return whole


def _default(key: str) -> Any:
    if key.endswith(_BY_DOCUMENT):
        return False
    owner, _, name = key.rpartition(".")
    fields = dataclasses.fields(ModelConfig if owner == "model" else AttentionConfig)
    return next((plain(x.default) for x in fields if x.name == name and x.default is not dataclasses.MISSING), None)
