"""Checks Hugging Face's `rope_scaling` mapping, and holds it as a value. This module imports without torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from megattn.common.errors import suggest
from megattn.common.fields import Count, NonNegative, Positive, checked

_ORIGINAL = "original_max_position_embeddings"
_HINTS: dict[str, Any] = {
    "factor": Positive,
    _ORIGINAL: Count,
    "low_freq_factor": Positive,
    "high_freq_factor": Positive,
    "attention_factor": Positive,
    "beta_fast": Positive,
    "beta_slow": Positive,
    "mscale": NonNegative,
    "mscale_all_dim": NonNegative,
    "truncate": bool,
    "short_factor": tuple[Positive, ...],
    "long_factor": tuple[Positive, ...],
}
# Each kind has the keys that it needs, and those that it may have.
KINDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor", _ORIGINAL), ("factor", "attention_factor")),
    "dynamic": (("factor", _ORIGINAL), ()),
    "proportional": ((), ("factor",)),
}
# transformers 5 keeps these two in the same mapping. They are fields of AttentionConfig.
FIELD_OF = {"rope_theta": "rotary_base", "partial_rotary_factor": "rotary_percent"}


class RopeScaling(dict[str, Any]):
    """A checked mapping that cannot change, so that the config that holds it can be hashed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("rope_scaling cannot change: use dataclasses.replace(config, rope_scaling={...})")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def read_scaling(mapping: Mapping[str, Any]) -> RopeScaling | None:
    """Returns the mapping in one spelling and without the keys of `FIELD_OF`, or None if it scales nothing."""
    values = {key: value for key, value in mapping.items() if value is not None and key not in FIELD_OF}
    names = {values.pop(key) for key in ("rope_type", "type") if isinstance(values.get(key), str)}
    if len(names) != 1 or (kind := names.pop()) not in KINDS:
        given = {key: mapping[key] for key in ("rope_type", "type") if key in mapping} or dict(mapping)
        raise ValueError(f"rope_scaling needs one rope_type out of {', '.join(KINDS)}, got {given}")
    needed, optional = KINDS[kind]
    longest = values.pop("max_position_embeddings", None) if _ORIGINAL in needed else None
    for key in values:
        if key not in needed + optional:
            raise ValueError(f"rope_scaling of type {kind} has no key {key}; {suggest(str(key), needed + optional)}")
        values[key] = checked(f"rope_scaling.{key}", values[key], _HINTS[key])
    if longest is not None:  # transformers reads this one from the model's config
        longest = checked("rope_scaling.max_position_embeddings", longest, Count)
        values[_ORIGINAL] = longest if kind == "dynamic" else values.get(_ORIGINAL, longest)
        if kind in ("yarn", "longrope"):
            values.setdefault("factor", longest / values[_ORIGINAL])
    for key in needed:
        if key not in values:
            hint = ", the length that the model had before the scaling" if key == _ORIGINAL else ""
            raise ValueError(f"rope_scaling of type {kind} needs {key}{hint}: add it")
    _check_values(kind, values)
    return None if kind == "default" else RopeScaling(rope_type=kind, **values)


def _check_values(kind: str, values: dict[str, Any]) -> None:
    if kind == "longrope" and "factor" not in values and "attention_factor" not in values:
        raise ValueError(
            "rope_scaling of type longrope needs factor or attention_factor: "
            f"add factor, which is the model's max_position_embeddings over its {_ORIGINAL}"
        )
    if kind == "llama3" and values["low_freq_factor"] > values["high_freq_factor"]:
        raise ValueError(
            f"rope_scaling.low_freq_factor {values['low_freq_factor']} must not exceed "
            f"high_freq_factor {values['high_freq_factor']}"
        )
    if (slow := values.get("beta_slow", 1)) > (fast := values.get("beta_fast", 32)):
        raise ValueError(f"rope_scaling.beta_slow {slow} must not exceed beta_fast {fast}")
    if kind == "longrope" and values[_ORIGINAL] < 2:
        raise ValueError(f"rope_scaling.{_ORIGINAL} must be at least 2 for longrope, got {values[_ORIGINAL]}")


def check_channels(scaling: Mapping[str, Any], channels: int, base: float) -> None:
    for key in ("short_factor", "long_factor"):
        if key in scaling and len(scaling[key]) != channels // 2:
            raise ValueError(
                f"rope_scaling.{key} has {len(scaling[key])} numbers, but RoPE turns {channels} channels: "
                f"give {channels // 2}, one for each pair"
            )
    if scaling["rope_type"] == "dynamic" and channels < 4:
        raise ValueError(f"rope_scaling of type dynamic needs at least 4 rotary channels, got {channels}")
    if scaling["rope_type"] == "yarn" and base <= 1:
        raise ValueError(f"rope_scaling of type yarn needs a rotary_base above 1, got {base}")


def follows_length(scaling: Mapping[str, Any] | None) -> bool:
    """Says whether the frequencies depend on the document's length."""
    return scaling is not None and scaling["rope_type"] in ("longrope", "dynamic")


def turns_alike(scaling: Mapping[str, Any] | None, shorter: int, longer: int) -> bool:
    """Says whether documents of these two lengths have the same frequencies."""
    if scaling is None or not follows_length(scaling):
        return True
    return bool(longer <= scaling[_ORIGINAL] or (scaling["rope_type"] == "longrope" and shorter > scaling[_ORIGINAL]))


def magnitude(scaling: Mapping[str, Any] | None) -> float:
    """Returns the factor on the rotated channels of both q and k."""
    if scaling is None or scaling["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if scaling["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(scaling["factor"], 1)) / math.log(scaling[_ORIGINAL]))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return yarn_gain(scaling["factor"], scaling["mscale"]) / yarn_gain(scaling["factor"], scaling["mscale_all_dim"])
    return yarn_gain(scaling["factor"], 1.0)


def yarn_gain(factor: float, weight: float) -> float:
    """YaRN's correction (Peng et al., 2023) for the flatter softmax of a context that is `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
