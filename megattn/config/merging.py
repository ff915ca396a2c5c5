"""Lays config keys over each other, and bounds their `${...}` interpolations, which OmegaConf would not.

Mappings merge key by key, except a rope_scaling that changes its type.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megattn.layers.rope_scaling import FIELD_OF

Keys = dict[str, Any]
_SCALING = "rope_scaling"
MAX_REFERENCES = 1000
MAX_CHARACTERS = 1 << 22
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*(?=\$\{)")  # an odd number of backslashes escapes the `${`
_ALLOWED = re.compile(r"\$\{ *(?:(\w[\w.]*)|oc\.env:[^${}]+) *\}")


def merged(base: Keys, changes: Keys) -> Keys:
    """Works on plain dicts, because OmegaConf would resolve `${...}` while merging."""
    result = base | changes
    for key, new in changes.items():
        if isinstance(new, dict) and isinstance(old := base.get(key), dict):
            result[key] = merged(_for_any_type(old) if key == _SCALING and _changes_type(old, new) else old, new)
    return result


class Overrider:
    """Applies `key=value` overrides to a tree, one after another."""

    def __init__(self, tree: DictConfig) -> None:
        self._tree = tree
        self._given: dict[str, Keys] = {}  # what the overrides so far have put into each rope_scaling

    def apply(self, override: str) -> None:
        for path, new in _scalings(OmegaConf.to_container(OmegaConf.from_dotlist([override])), ""):
            old, given = (
                OmegaConf.select(self._tree, path, throw_on_resolution_failure=False),
                self._given.get(path, {}),
            )
            before: Any = OmegaConf.to_container(old) if isinstance(old, DictConfig) else {}
            if _changes_type(before, new):
                given = {} if _type(given) else given  # `factor=2 rope_type=linear` means the same in either order.
                OmegaConf.update(self._tree, path, _for_any_type(before) | given, merge=False)
            self._given[path] = given | new
        self._tree.merge_with_dotlist([override])


def _scalings(keys: Any, prefix: str) -> Iterator[tuple[str, Keys]]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from [(f"{prefix}{key}", value)] if key == _SCALING else _scalings(value, f"{prefix}{key}.")


def _type(scaling: Keys) -> Any:
    return scaling.get("rope_type") or scaling.get("type")


def _changes_type(old: Keys, new: Keys) -> bool:
    return bool(_type(old) and _type(new) and _type(old) != _type(new))


def _for_any_type(scaling: Keys) -> Keys:
    """Returns the entries that are settings of the layer, such as its base, and so outlive a change of type."""
    return {key: value for key, value in scaling.items() if key in FIELD_OF}


def check_interpolations(values: Any) -> None:
    """Checks that every interpolation in the unresolved `values` is allowed, and that the expansion stays small.

    The check follows each reference, but never builds the expanded result.
    """
    pending, references, characters = list(_leaves(values, "")), 0, 0
    while pending:
        key, text = pending.pop()
        characters += len(text) + 1
        for opening in _OPENING.finditer(text):
            if not (match := _ALLOWED.match(text, opening.end())):
                raise ValueError(
                    f"{key}: {text[opening.end() :][:40]!r} must be ${{a.full.key}} or ${{oc.env:NAME}}, "
                    "or start with a backslash to stand for itself"
                )
            references += 1
            if references > MAX_REFERENCES:
                raise ValueError(f"{key}: interpolations form a cycle, or expand over {MAX_REFERENCES} times")
            if match[1]:
                pending += _leaves(_select(values, match[1]), key)
        if characters > MAX_CHARACTERS:
            raise ValueError(f"{key}: the config expands to over {MAX_CHARACTERS} characters")


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, str(value)


def _select(value: Any, key: str) -> Any:
    """Returns the value at a dotted key.

    The lookup stops early at a leaf, because the leaf may be an interpolation whose target holds the rest of the key.
    """
    for name in key.split("."):
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
    return value
