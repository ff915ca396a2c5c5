"""Model-parallel sparse attention for PyTorch, with its own Pallas TPU kernel.

Names load on first use, so `megattn.masks` and `megattn.pallas` work without torch, and nothing here loads JAX or
torch_xla before it is needed.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from megattn import _transformers_hook, masks

if TYPE_CHECKING:
    from megattn import mods
    from megattn.config import AttentionConfig
    from megattn.functional import attention, attention_with_stats
    from megattn.module import SparseSelfAttention
    from megattn.parallel import Sharding
    from megattn.plot import plot_mask
    from megattn.schedule import cache_clear, cache_info
    from megattn.swap import swap_attention
    from megattn.tiling import Tiles, Tiling

__version__ = "0.1.0"
__all__ = [
    "AttentionConfig",
    "Sharding",
    "SparseSelfAttention",
    "Tiles",
    "Tiling",
    "attention",
    "attention_with_stats",
    "cache_clear",
    "cache_info",
    "masks",
    "mods",
    "plot_mask",
    "swap_attention",
]

_HOMES = {
    "AttentionConfig": "config",
    "Sharding": "parallel",
    "SparseSelfAttention": "module",
    "Tiles": "tiling",
    "Tiling": "tiling",
    "attention": "functional",
    "attention_with_stats": "functional",
    "cache_clear": "schedule",
    "cache_info": "schedule",
    "plot_mask": "plot",
    "swap_attention": "swap",
}


def __getattr__(name: str) -> Any:
    if name in ("mods", "swap"):
        return importlib.import_module(f"megattn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'megattn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"megattn.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


_transformers_hook.register_when_loaded()
