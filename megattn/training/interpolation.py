"""Limits a config's `${...}` interpolations to plain references of a bounded total size.

On its own, OmegaConf would expand references and call resolvers without any limit.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

MAX_REFERENCES = 1000
MAX_CHARACTERS = 1 << 22
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*(?=\$\{)")  # an odd number of backslashes escapes the `${`
_ALLOWED = re.compile(r"\$\{ *(?:(\w[\w.]*)|oc\.env:[^${}]+) *\}")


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
