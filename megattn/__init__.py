"""Model-parallel sparse attention for PyTorch, with its own Pallas TPU kernel.

Names load on first use, so `megattn.masks` and `megattn.pallas` work without torch, and nothing here loads JAX or
torch_xla before it is needed.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from megattn import _moved, masks
from megattn.common.imports import after_import

if TYPE_CHECKING:
    from megattn import drop_in, mods
    from megattn.core.schedule import cache_clear, cache_info
    from megattn.core.tiling import Tiles, Tiling
    from megattn.core.trees import path_positions
    from megattn.functional import attention, attention_with_stats
    from megattn.layers.config import AttentionConfig
    from megattn.layers.self_attention import SparseSelfAttention
    from megattn.layers.sharing import SharedKV
    from megattn.parallel import Sharding
    from megattn.plot import plot_mask, plot_weights
    from megattn.recording import record
    from megattn.swap import swap_attention
    from megattn.swap.scoring import log_probs

__version__ = "0.5.0"
__all__ = [
    "AttentionConfig",
    "Sharding",
    "SharedKV",
    "SparseSelfAttention",
    "Tiles",
    "Tiling",
    "attention",
    "attention_with_stats",
    "cache_clear",
    "cache_info",
    "drop_in",
    "log_probs",
    "masks",
    "mods",
    "path_positions",
    "plot_mask",
    "plot_weights",
    "record",
    "swap_attention",
]

_HOMES = {
    "AttentionConfig": "layers.config",
    "Sharding": "parallel",
    "SharedKV": "layers.sharing",
    "SparseSelfAttention": "layers.self_attention",
    "Tiles": "core.tiling",
    "Tiling": "core.tiling",
    "attention": "functional",
    "attention_with_stats": "functional",
    "cache_clear": "core.schedule",
    "cache_info": "core.schedule",
    "log_probs": "swap.scoring",
    "path_positions": "core.trees",
    "plot_mask": "plot",
    "plot_weights": "plot",
    "record": "recording",
    "swap_attention": "swap",
}


def __getattr__(name: str) -> Any:
    if name in ("backends", "drop_in", "mods", "pallas", "swap"):
        return importlib.import_module(f"megattn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'megattn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"megattn.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


def _register_with_transformers() -> None:
    # A version of transformers that lacks the interfaces must still load. It then refuses the name itself.
    with contextlib.suppress(ImportError):
        importlib.import_module("megattn.integrations.transformers.hooks")


_moved.install()
# This makes `attn_implementation="megattn"` work. Every model imports that module before it looks an implementation up.
after_import("transformers.modeling_utils", _register_with_transformers)
