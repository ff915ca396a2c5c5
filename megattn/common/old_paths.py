"""Lets modules that have moved be imported under the names that earlier releases gave them."""

from __future__ import annotations

from pathlib import Path


def old_paths(package: str) -> str:
    """Returns the folder of a package's thin re-exports. The package appends it to its `__path__`."""
    return str(Path(__file__).parents[1].joinpath("_old_paths", *package.split(".")[1:]))
