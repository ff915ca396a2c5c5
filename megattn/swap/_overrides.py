"""The settings that a swap may put in place of a model's own."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import Any

from megattn.backends import check_backend
from megattn.common.errors import suggest
from megattn.core import settings
from megattn.layers.selectors.settings import Selector, read_selector
from megattn.masks import Mask
from megattn.parallel import Sharding

Overrides = Mapping[str, Any]
KEEP_THE_RESULT = ("backend", "sharding", "tiling")
_NAMES = ("mask", "scale", "softcap", "dropout", "score_mod", "selector", *KEEP_THE_RESULT)


class Lost(enum.Enum):
    """Stands for an override that a model was saved with, and that its files could not hold."""

    LOST = "lost in saving"

    def __str__(self) -> str:
        return f"<{self.value}>"


def changes_the_result(overrides: Any) -> bool:
    return isinstance(overrides, Mapping) and not overrides.keys() <= set(KEEP_THE_RESULT)


def merged(old: Overrides, new: Overrides) -> dict[str, Any]:
    """Checks the new overrides and lays them over the old ones. None gives a setting back to the model."""
    for name in new:
        if name not in _NAMES:
            raise TypeError(f"{name} is no setting that a swap can override; {suggest(name, _NAMES)}")
    overrides = {name: value for name, value in {**old, **new}.items() if value is not None}
    if isinstance(overrides.get("selector"), Mapping):
        overrides["selector"] = read_selector(overrides["selector"])
    _check(**{name: value for name, value in overrides.items() if value is not Lost.LOST})
    return overrides


def _check(
    mask: Any = None,
    scale: Any = None,
    softcap: Any = None,
    dropout: Any = 0.0,
    score_mod: Any = None,
    selector: Any = None,
    backend: Any = "auto",
    sharding: Any = None,
    tiling: Any = None,
) -> None:
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask must come from megattn.masks, such as masks.window(127), got {type(mask).__name__}")
    settings.check_scale(scale, 1)
    settings.check_softcap(None if softcap == math.inf else softcap)
    settings.check_dropout(dropout)
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, q_idx, kv_idx), got {score_mod!r}")
    if selector is not None and (not isinstance(selector, Selector) or selector.is_learned):
        raise ValueError(
            "a swap adds no weights, so selector must be a mapping such as "
            f"{{'kind': 'moba', 'block_size': 128, 'blocks': 16}}, got {selector!r}"
        )
    check_backend(backend, settings.check_tiling(tiling))
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a megattn.Sharding(mesh, ...), got {type(sharding).__name__}")
    if sharding is not None and sharding.balanced:
        raise ValueError("a swapped model keeps its tokens in their natural order: make the Sharding balanced=False")
