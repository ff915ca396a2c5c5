"""Makes `attn_implementation="megattn"` known to transformers once that is loaded, without loading it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRIGGER = "transformers.modeling_utils"  # every model imports it before it can look an implementation up


def register_when_loaded() -> None:
    if _TRIGGER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    # A version that lacks the interfaces must still load. It then refuses the name itself.
    with contextlib.suppress(ImportError):
        importlib.import_module("megattn.swap._hf")


class _Watcher:
    """Finds nothing itself: it lets the other finders load the one module, and registers afterwards."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _TRIGGER or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _TRIGGER:
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
