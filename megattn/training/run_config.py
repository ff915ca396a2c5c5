"""Loads a run's config, with the keys that it inherits from a pretrained model or keeps from its own checkpoint.

Inherited keys replace the model and the tokenizer of a shipped config, and the user's own files and overrides change
them. `checkpoint` loads torch, which other configs do not need, so it is imported late.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megattn.common.errors import InputError
from megattn.common.files import open_store
from megattn.common.imports import require_installed
from megattn.config.loader import Draft, read_draft
from megattn.config.merging import merged
from megattn.config.schema import RunConfig
from megattn.layers.rope_scaling import FIELD_OF
from megattn.models.config import NOT_ARCHITECTURE, ModelConfig, differences, model_config

Keys = dict[str, Any]
# Under another value of one of these, the weights would not fit, or would fit and mean something else.
_FIXED = {f"model.{key}" for key in ("num_layers", "ffn_hidden_size", "post_norms")} | {
    f"model.attention.{key}"
    for key in (
        *("hidden_size", "num_attention_heads", "kv_channels"),
        *("add_bias_linear", "add_qkv_bias", "qk_layernorm", "learnable_sinks", "layernorm_zero_centered_gamma"),
        *("attention_output_gate", "qk_norm_across_heads", "multi_latent_attention", "q_lora_rank", "kv_lora_rank"),
        *("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "keys_as_values"),
    )
}


def load_config(name: str, overrides: Sequence[str] = (), *, may_resume: bool = False) -> RunConfig:
    """With `may_resume`, a run that has checkpoints takes the keys of `model.init_from` from them."""
    draft = read_draft(name, overrides)
    config = completed(draft, may_resume)
    if may_resume and (config.train.bfloat16_residual or any(layer.chunk_size for layer in config.model.pattern())):
        return completed(replace(draft, own=merged(_kept_on_resume(draft), draft.own)), may_resume)
    return config


def completed(draft: Draft, may_resume: bool = False) -> RunConfig:
    name, bare, reference = (_name(draft, f"model.{key}") for key in ("init_from", "config_from", "model_class"))
    if name and bare:
        raise InputError(f"model.config_from is {bare}, but model.init_from {name} has a config of its own: remove one")
    if name or bare:  # A shipped config's model makes way.
        draft = replace(draft, shipped=_without_architecture(draft.shipped))
    by_class = bool(bare or reference or draft.select("model.transformers") is not None)
    if not name and not by_class:
        return draft.build()
    from megattn.checkpoint import open_pretrained

    recipes = [saved.recipe for saved in _checkpoints_of(draft) if saved.recipe] if may_resume and name else []
    keys = next((x.inherited for x in reversed(recipes) if x.config["model"]["init_from"] == name), None)
    if keys is None and (source := name or bare):
        try:
            keys = (pretrained := open_pretrained(source, by_class, reference)).keys
            _ = pretrained.config
        except InputError as error:
            raise InputError(f"model.{'init_from' if name else 'config_from'}: {error}") from None
        if bare and not pretrained.has_tokenizer:
            keys = {"model": keys["model"]}
    if by_class or (keys and keys["model"].get("transformers") is not None):
        require_installed(("transformers",), "model.transformers", "hf")
        from megattn.training.classes import config_of_a_class

        draft = replace(draft, shipped=_without_architecture(draft.shipped, "transformers", "model_class"))
        return config_of_a_class(draft, _inherited(keys, draft.given()) if keys else {})
    assert keys is not None
    config = draft.build(_inherited(keys, draft.given()))
    _check_weights_fit(keys, config.model)
    return config


def _name(draft: Draft, key: str) -> str | None:
    """Any other value is refused when the config is built."""
    return value if isinstance(value := draft.select(key), str) and value.strip() else None


def _without_architecture(shipped: Keys, *kept: str) -> Keys:
    """Returns a shipped config without the keys that say what its model computes."""
    model = {key: x for key, x in shipped.get("model", {}).items() if key in (*NOT_ARCHITECTURE, "lora", *kept)}
    layer = shipped.get("model", {}).get("attention", {})
    return shipped | {"model": model | {"attention": {key: layer[key] for key in NOT_ARCHITECTURE if key in layer}}}


def _inherited(keys: Keys, given: Keys) -> Keys:
    """Returns a pretrained model's keys, less those that make sense only beside a value that the user has replaced."""
    keys = copy.deepcopy(keys)
    data, attention = keys.get("data", {"tokenizer": None}), keys["model"]["attention"]
    if keys["model"].get("lora") is None:
        keys["model"].pop("lora", None)
    tokenizer = _section(given, "data").get("tokenizer", data["tokenizer"])
    if tokenizer != data["tokenizer"]:
        data |= {"separator": None} | ({"add_special_tokens": False} if tokenizer is None else {})
    layers = [attention, *keys["model"].get("layer_pattern", ())]
    if not any(layer.get("chunk_size") for layer in layers):  # Chunks that the user adds get today's default.
        attention.pop("chunk_by_document", None)
    for entry, field in FIELD_OF.items():
        if _section(given, "model", "attention", "rope_scaling").get(entry) is not None:
            attention.pop(field, None)
    return keys


def _check_weights_fit(keys: Keys, config: ModelConfig) -> None:
    """Raises if the user's keys describe a model that the pretrained model's weights cannot fill."""
    before = model_config(keys["model"])
    changes = [f"{key} {change}" for key, change in differences(before, config).items() if key in _FIXED]
    pairs = zip(before.layers(), config.layers(), strict=False)
    if unpooled := next(((a.kv_heads, b.kv_heads) for a, b in pairs if a.kv_heads % b.kv_heads), None):
        changes.append("model.attention.num_query_groups from {} to {}, which does not divide it".format(*unpooled))
    if config.vocab_size is not None and config.vocab_size < keys["model"]["vocab_size"]:
        changes.append(f"model.vocab_size from {before.vocab_size} down to {config.vocab_size}")
    if changes:
        raise InputError(
            f"the weights of model.init_from {config.init_from} do not fit a config that changes "
            f"{', '.join(changes)}: remove {'that key' if len(changes) == 1 else 'those keys'}"
        )


def _kept_on_resume(draft: Draft) -> Keys:
    """Returns the keys that keep a resumed run's numbers as they were, where an earlier release had other defaults."""
    saved = _checkpoints_of(draft)
    kept: Keys = {}
    if saved and not saved[-1].run.get("model.attention.chunk_by_document"):
        kept["model"] = {"attention": {"chunk_by_document": False}}
    if saved and not (saved[-1].recipe and saved[-1].recipe.config["train"].get("bfloat16_residual")):
        kept["train"] = {"bfloat16_residual": False}
    return kept


def _checkpoints_of(draft: Draft) -> list[Any]:
    from megattn.checkpoint.folder import location_of, survey
    from megattn.checkpoint.storage import Folder

    location = location_of(draft.select("train.checkpoint_dir"), draft.select("output_dir", RunConfig.output_dir))
    with contextlib.suppress(OSError, ValueError, ImportError):  # The run reports these when it claims the folder.
        return survey(Folder(*open_store(str(location)))).saved
    return []


def _section(keys: Any, *path: str) -> Keys:
    for name in path:
        keys = keys.get(name) if isinstance(keys, dict) else None
    return keys if isinstance(keys, dict) else {}
