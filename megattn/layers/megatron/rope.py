"""Reads RoPE and its scaling from Megatron's or NeMo's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megattn.layers.megatron.source import STAY, Source, entry
from megattn.layers.rope_scaling import yarn_gain

# These are arguments of GPTModel, which a TransformerConfig does not hold. So they may be given as keywords.
KEYWORDS = ("position_embedding_type", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor")
_KINDS = ("rope", "yarn", "learned_absolute", "none")


def rope_fields(settings: Source, layer_number: int | None) -> dict[str, Any]:
    """Returns the fields for a layer without latent attention."""
    kind = "rope" if settings.get("use_rotary_position_embeddings") else settings.get("position_embedding_type")
    if kind not in _KINDS:
        raise ValueError(
            f"position_embedding_type must be {', '.join(_KINDS[:-1])} or none, got {kind!r}. A TransformerConfig "
            "does not hold it: pass it as a keyword, with the rotary_base and rotary_percent that GPTModel got"
        )
    if kind not in ("rope", "yarn") or _lacks_rope(settings, layer_number):
        return {"rotary_percent": 0.0}
    if kind == "rope":
        return {"rope_scaling": _scaling(settings)}
    for name in ("yarn_rotary_scaling_factor", "yarn_original_max_position_embeddings"):
        if settings.get(name) is None:
            raise ValueError(f"position_embedding_type is yarn, but the settings have no {name}: set it on them")
    # Megatron's YaRN turns every channel, whatever rotary_percent says.
    return {"rope_scaling": _yarn(settings, "yarn_", mscale_all_dim=None), "rotary_percent": 1.0}


def latent_rope_fields(settings: Source, head_size: int) -> dict[str, Any]:
    """Megatron's latent attention makes its own RoPE and its own scale, and reads none of the usual settings."""
    if settings.get("rotary_interleaved"):
        raise ValueError(f"rotary_interleaved gives latent attention a pairing of channels that we lack: {STAY}")
    if (kind := settings.get("rope_type", default="yarn")) not in ("rope", "yarn"):
        raise ValueError(f"rope_type must be rope or yarn, got {kind!r}")
    gain = yarn_gain(settings.get("rotary_scaling_factor", default=40), settings.get("mscale_all_dim", default=0))
    fields: dict[str, Any] = {"softmax_scale": gain**2 * head_size**-0.5}
    if kind == "yarn":
        fields |= {"rope_scaling": _yarn(settings, "", mscale_all_dim=0.0), "rotary_percent": 1.0}
    return fields


def is_nope_layer(settings: Source, layer_number: int | None) -> bool:
    """NeMo's Llama 4 has neither RoPE nor a QK norm in these layers."""
    interval = settings.get("nope_layer_interval")
    return bool(interval and layer_number and layer_number % interval == 0)


def _lacks_rope(settings: Source, layer_number: int | None) -> bool:
    skip = settings.get("no_rope_freq")
    if skip and layer_number and (layer_number % skip == 0 if isinstance(skip, int) else entry(skip, layer_number)):
        return True
    return is_nope_layer(settings, layer_number)


def _scaling(settings: Source) -> Mapping[str, Any] | None:
    if isinstance(given := settings.get("rope_scaling"), Mapping):
        return given
    found: dict[str, Mapping[str, Any]] = {}
    if given or settings.get("use_rope_scaling"):
        found["rope_scaling"] = _llama3(settings.get("rope_scaling_factor", default=8), 1, 4, 8192)
    # NeMo 1 has a switch for the scaling. In NeMo 2, only the models that scale have a scale_factor.
    if settings.get("scale_positional_embedding", default=settings.get("scale_factor")):
        defaults = {"scale_factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
        found["scale_factor"] = _llama3(*(settings.get(name, default=x) for name, x in defaults.items()))
    if name := settings.first_set("seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"):
        found[name] = {"rope_type": "linear", "factor": settings.get(name)}
    found = {name: scaling for name, scaling in found.items() if scaling["factor"] != 1}
    if len(found) > 1:
        raise ValueError(f"{' and '.join(found)} both scale RoPE, but the layer takes one scaling: {STAY}")
    if (factor := settings.get("yarn_rotary_scaling_factor", default=1)) > 1:
        raise ValueError(
            f"yarn_rotary_scaling_factor is {factor}, but position_embedding_type is rope: pass yarn, or remove it"
        )
    return next(iter(found.values()), None)


def _llama3(factor: float, low: float, high: float, length: int) -> dict[str, Any]:
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    return {"rope_type": "llama3", "factor": factor} | bands


def _yarn(settings: Source, prefix: str, mscale_all_dim: float | None) -> dict[str, Any]:
    factor = settings.get(f"{prefix}rotary_scaling_factor", default=40)
    above = settings.get(f"{prefix}mscale", default=None if prefix else 1.0)
    below = settings.get(f"{prefix}mscale_all_dim", default=mscale_all_dim)
    above, below = (1.0, 0.0) if above is None or below is None else (above, below)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": settings.get(f"{prefix}original_max_position_embeddings", default=4096),
        "beta_fast": settings.get(f"{prefix}beta_fast", default=32),
        "beta_slow": settings.get(f"{prefix}beta_slow", default=1),
        "truncate": settings.get("yarn_correction_range_round_to_int", default=True) if prefix else True,
        # Unlike Megatron, transformers ignores both mscales if one of them is 0. So the ratio is given outright.
        "attention_factor": yarn_gain(factor, above) / yarn_gain(factor, below),
    }
