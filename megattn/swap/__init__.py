"""Puts megattn's attention into existing models. This room knows no library: `integrations` has the families."""

from __future__ import annotations

from typing import Any

from megattn.common.imports import from_integrations
from megattn.swap.api import report, restore, swap_attention
from megattn.swap.choosing import choose_layers
from megattn.swap.registered import register

__all__ = ["CoreAttention", "choose_layers", "load_megatron_weights", "register", "report", "restore", "swap_attention"]
_OF_MEGATRON = {"CoreAttention": "megatron.core_attention", "load_megatron_weights": "megatron.weights"}


def __getattr__(name: str) -> Any:
    if name not in _OF_MEGATRON:
        raise AttributeError(f"module 'megattn.swap' has no attribute {name!r}")
    return from_integrations(_OF_MEGATRON[name], name)
