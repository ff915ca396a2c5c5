"""Where the names in stored pickles and exports have moved. A name that a release may have stored never leaves this.

A key is a module, all of whose names went to one place, or a single name that went elsewhere. Nothing else uses these
paths, and programs should not import them.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HF = "megattn.integrations.transformers"
MOVED = {
    # 6d2b7b5
    "_layout.base": "megattn.parallel.layout.base",
    "_layout.dtensor": "megattn.parallel.layout.dtensor",
    "_layout.xla": "megattn.parallel.layout.xla",
    "_split": "megattn.core.split",
    "masks._bands": "megattn.masks.bands",
    "masks._base": "megattn.masks.base",
    "masks._block_mask": "megattn.masks.flex_block_mask",
    "masks._blocks": "megattn.masks.block_layout",
    "masks._heads": "megattn.masks.heads",
    "masks._mods": "megattn.masks.mask_mod",
    "module": "megattn.layers.self_attention",
    "swap._report:Report": "megattn.swap.api:SwapReport",
    "tiling": "megattn.core.tiling",
    "training.model": "megattn.models.gpt",
    "training.schema:ModelConfig": "megattn.models.config:ModelConfig",
    # 09052f5
    "models.hf.modeling": f"{_HF}.modeling",
    "parallel._sharding": "megattn.parallel.sharding",
    "swap._adapters": "megattn.swap.registered",
    "swap._crossings:Crossing": "megattn.swap.family:DocumentLeak",
    "swap._hf._install": f"{_HF}.install",
    "swap._hf._install:_StockView": f"{_HF}.saved_swap:StockView",
    "swap._hf._stored:_Saving": "functools:partial",
    "swap._hf._stored:_save": f"{_HF}.saved_swap:save_pretrained",
    "swap._layer": "megattn.swap.layer",
    "swap._megatron": "megattn.integrations.megatron.core_attention",
    "swap._nanogpt": "megattn.integrations.nanogpt",
    "swap._report": "megattn.swap.api",
    "swap._segments:_Inbox": "megattn.swap.segment_ids:SegmentIdContext",
}
_MODULES = {f"megattn.{key.partition(':')[0]}." for key in MOVED}


class MovedModules:
    """An import finder and loader. It comes last, so it sees only the modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_known = any(module.startswith(f"{name}.") for module in _MODULES)
        return ModuleSpec(name, self, is_package=True) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("megattn.")

        def find(name: str) -> Any:
            if f"{old}:{name}" in MOVED:
                return pkgutil.resolve_name(MOVED[f"{old}:{name}"])
            if old in MOVED and not name.startswith("__"):
                return getattr(importlib.import_module(MOVED[old]), name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(MovedModules())
