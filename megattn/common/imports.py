"""Imports things by name, such as optional packages and a config's functions, and waits for others' imports."""

from __future__ import annotations

import importlib.util
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from megattn.common.errors import InputError, missing_extra

FORMS = "package.module:function or path/to/file.py:function"


def installed(module: str) -> bool:
    """Says whether a module could be imported, without importing it."""
    return importlib.util.find_spec(module) is not None


def require_installed(modules: Iterable[str], feature: str, extra: str) -> None:
    """Raises an InputError unless all the modules that a feature needs are installed. No module is imported."""
    for module in modules:
        if not installed(module):
            raise missing_extra(feature, extra, ImportError(f"{module} is not installed"))


def require(module: str, feature: str, extra: str) -> None:
    """Imports a module, or raises an InputError that names the feature and the extra that installs the module."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(feature, extra, error) from None


def is_reference(text: str) -> bool:
    """Returns whether `text` has the form package.module:function or path/to/file.py:function."""
    return bool(re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):[^\W\d]\w*", text))


def load_function(key: str, reference: str) -> Callable[..., Any]:
    """Returns the function that `reference` names. `key` is the config key to mention in errors.

    Loading the function imports its module or file, and so runs that code.
    """
    source, _, name = reference.rpartition(":")
    try:
        found = getattr(_import_file(source), name) if source.endswith(".py") else resolve_name(reference)
    except (ImportError, OSError) as error:
        raise InputError(f"{key} is {reference}, which cannot be loaded: {error}. Name it as {FORMS}") from error
    except AttributeError as error:
        raise InputError(f"{key} is {reference}, but loading {source} gave no {name}: {error}") from error
    if not callable(found):
        raise InputError(f"{key} is {reference}, which is a {type(found).__name__} and no function")
    return found


def _import_file(source: str) -> Any:
    path = Path(source).expanduser().resolve()
    name = f"_megattn_file_{zlib.crc32(bytes(path))}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def from_integrations(module: str, name: str) -> Any:
    """Loads a name from `megattn.integrations`. It builds on the rooms whose public methods lead into it."""
    return resolve_name(f"megattn.integrations.{module}:{name}")


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs `action` once the module `name` is loaded, or right away if it already is.

    Until the module is imported, a finder waits for it on `sys.meta_path`.
    """
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that lets the other finders locate the module, and wraps their loader to run `action` afterwards."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    # Build a new list, because another thread may be iterating over the old one.
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                    self.action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
