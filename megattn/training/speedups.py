"""The settings with which a shipped config only speeds its steps up. They give way to what the user changes."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from megattn.training.merging import Keys
from megattn.training.schema import RunConfig

_KEEP, _NARROW = ("model", "keep_attention"), ("train", "bfloat16_residual")
# Each one's value where it cannot be had. The strategy all_gather suits every layer, and never has to give way.
_OTHERWISE = {_KEEP: False, _NARROW: False, ("model", "keep_outputs"): False, ("mesh", "context_strategy"): "ring"}
Speedups = dict[tuple[str, str], Any]


def set_aside(shipped: Keys, own: Keys, overrides: Keys) -> tuple[Keys, Speedups]:
    """Takes out the speed-ups that the user's own files and overrides do not mention.

    A narrow residual stream changes the numbers, so a file that extends a shipped config does not inherit it.
    """
    rest, speedups = dict(shipped), Speedups()
    for (section, key), otherwise in _OTHERWISE.items():
        is_named = _has(own, section, key) or _has(overrides, section, key)
        if _has(shipped, section, key) and not is_named and shipped[section][key] != "all_gather":
            rest[section] = rest[section] | {key: otherwise}
            if not (own and (section, key) == _NARROW):
                speedups[section, key] = shipped[section][key]
    return rest, speedups


def applied(config: RunConfig, speedups: Speedups, may_resume: bool) -> RunConfig:
    """Adds each speed-up that the rest of the config allows. A run that resumes keeps the residual stream it had."""
    for path, value in speedups.items():
        if path == _KEEP and not _can_keep(config):
            continue
        if path == _NARROW and value and may_resume and _was_wide(config):
            continue
        with contextlib.suppress(ValueError):
            section = dataclasses.replace(getattr(config, path[0]), **{path[1]: value})
            config = dataclasses.replace(config, **{path[0]: section})
    return config


def _has(keys: Keys, section: str, key: str) -> bool:
    return isinstance(keys.get(section), dict) and key in keys[section]


def _can_keep(config: RunConfig) -> bool:
    able = ("pallas", "blockwise", *["auto"] * (config.device in ("xla", "tpu", "cpu")))
    return all(layer.backend in able for layer in config.model.pattern())


def _was_wide(config: RunConfig) -> bool:
    from megattn.training.checkpoints.claim import location_of  # These load torch.
    from megattn.training.origins.inheritance import saved_in

    saved = saved_in(str(location_of(config.train.checkpoint_dir, config.output_dir)))
    return bool(saved) and not (saved[-1].recipe and saved[-1].recipe.config["train"].get(_NARROW[1]))
