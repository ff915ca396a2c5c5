"""Looks settings up in any of the forms that Megatron and NeMo keep them in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

STAY = "keep Megatron's layer, and swap its core attention"


class Source:
    """Gives uniform access to settings held in an object's attributes, a mapping's keys or a YAML file's blocks."""

    def __init__(self, source: Any, changes: Mapping[str, Any]) -> None:
        if isinstance(source, str | os.PathLike):
            from omegaconf import OmegaConf

            source = OmegaConf.load(os.fspath(source))
        self.blocks: list[Any] = [changes, source]
        for name in ("model", "language_model", "mcore_customization_config"):
            if isinstance(source, Mapping) and isinstance(source.get(name), Mapping):
                self.blocks.insert(1, source := source[name])
        # Only this private method of OmegaConf says under which key a block was found.
        key_of = getattr(type(self.blocks[-1]), "_key", None) if isinstance(self.blocks[-1], Mapping) else None
        self.key = key_of and key_of(self.blocks[-1])

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def has(self, name: str) -> bool:
        """Says whether the setting is there, even as None."""
        return any(name in block if isinstance(block, Mapping) else hasattr(block, name) for block in self.blocks)

    def get(self, *names: str, default: Any = None) -> Any:
        for block in self.blocks:
            for name in names:
                if (value := lookup(block, name)) is not None:
                    return value
        return default


def lookup(block: Any, name: str) -> Any:
    return block.get(name) if isinstance(block, Mapping) else getattr(block, name, None)


def entry(pattern: Any, layer_number: int) -> bool:
    if isinstance(pattern, str) or layer_number > len(pattern):
        raise ValueError(f"the layer pattern {pattern!r} must be a number, or a list that reaches layer {layer_number}")
    return bool(pattern[layer_number - 1])
