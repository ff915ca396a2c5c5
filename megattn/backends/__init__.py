"""The implementations behind `attention()`, and the choice among them."""

from __future__ import annotations

from typing import Any

BACKENDS = ("auto", "pallas", "blockwise", "reference")


def check_backend(name: Any) -> str:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return str(name)
