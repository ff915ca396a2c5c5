"""The back ends by name, and the refusal of what one of them does not support. This module needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from megattn.backends.interface import FEATURES, TRANSFORMS, Backend, unlisted_feature
from megattn.common.errors import suggest

if TYPE_CHECKING:
    from megattn.core.call import Call

REGISTERED: dict[str, Backend] = {}  # The package's __init__ adds those that are built in.
PALLAS_BACKENDS = ("pallas", "pallas_call_jax")
BACKENDS = ("auto", *PALLAS_BACKENDS, "flex", "blockwise", "reference")  # the names that are built in
_LABELS = {"ring": "the strategy 'ring'", "ulysses": "the strategy 'ulysses'"}


class UnsupportedError(ValueError, TypeError):
    """A back end cannot take a call. The cause may be a value or a dtype, so callers can catch it as either."""


def register(backend: Backend) -> None:
    """Makes `backend=backend.name` work wherever a back end can be named."""
    if not isinstance(backend, Backend):
        raise TypeError(f"register takes an instance of a subclass of megattn.backends.Backend, got {backend!r}")
    name, supports = getattr(backend, "name", None), getattr(backend, "supports", None)
    if not isinstance(name, str) or name in BACKENDS:
        raise ValueError(f"a back end's name must be a string other than {', '.join(BACKENDS)}, got {name!r}")
    if not isinstance(supports, set | frozenset):
        raise TypeError(f"{type(backend).__name__}.supports must be a set of feature names, got {supports!r}")
    for feature in supports - FEATURES:
        raise ValueError(
            f"backend {name!r} lists {feature!r}, which is no feature; {suggest(feature, sorted(FEATURES))}"
        )
    REGISTERED[name] = backend


def check_backend(name: Any, tiling: Any = None) -> str:
    """Checks that a back end has this name. A config can pass its `tiling` too, to be refused before any call."""
    if not isinstance(name, str) or (name != "auto" and name not in REGISTERED):
        raise ValueError(f"backend must be one of auto, {', '.join(REGISTERED)}, got {name!r}")
    if tiling is not None and name != "auto" and "tiling" not in REGISTERED[name].supports:
        _refuse(name, "tiling")
    return name


def lacking(backend: Backend, call: Call, device_type: str) -> str | None:
    """Returns what the back end lacks for such a call on such a device, or None if it can take the call."""
    return unlisted_feature(call, backend.supports) or backend.obstacle(call, device_type)


def check_takes(backend: Backend, call: Call) -> None:
    if (missing := lacking(backend, call, call.q.device.type)) is not None:
        _refuse(backend.name, missing)


def _refuse(name: str, missing: str) -> NoReturn:
    others = [other for other, backend in REGISTERED.items() if missing in backend.supports]
    if others and set(others) <= set(PALLAS_BACKENDS):
        raise UnsupportedError(
            f"{_LABELS.get(missing, missing)} is for the back end 'pallas', not {name!r}: "
            "set backend='pallas', or leave it out"
        )
    # Only `auto` steers around what flex lacks. It takes pallas on a TPU and blockwise on a CPU whatever the call is.
    choices = ["auto"] * (name == "flex") + (others if missing in FEATURES else ["blockwise"])
    choices += ["reference"] * (missing == TRANSFORMS)
    fixes = ["cast to float32"] * (missing == "float64" and name != "flex")
    fixes += [f"use backend={' or '.join(map(repr, choices))}" if choices else "leave it out"]
    raise UnsupportedError(f"backend {name!r} has no {missing}: {', or '.join(fixes)}")
