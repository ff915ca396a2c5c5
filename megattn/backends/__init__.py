"""The implementations behind `attention()`, and the choice among them."""

from __future__ import annotations

from typing import Any

PALLAS_BACKENDS = ("pallas", "pallas_call_jax")  # those that take a tiling, and every strategy
BACKENDS = ("auto", *PALLAS_BACKENDS, "flex", "blockwise", "reference")


def check_backend(name: Any) -> str:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return str(name)
