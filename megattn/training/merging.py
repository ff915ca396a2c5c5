"""Lays one set of config keys over another. Mappings merge key by key, except a rope_scaling that changes its type."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megattn.layers.rope_scaling import FIELD_OF

Keys = dict[str, Any]
_SCALING = "rope_scaling"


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
