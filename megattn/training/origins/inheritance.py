"""Decides which of an origin's keys a run inherits.

They replace the model and the tokenizer of a shipped config, and the user's own files and overrides change them.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from megattn.common.errors import InputError
from megattn.layers.rope_scaling import FIELD_OF
from megattn.models.config import ModelConfig
from megattn.models.keys import NOT_ARCHITECTURE, differences, model_config
from megattn.training.checkpoints import survey
from megattn.training.checkpoints.claim import location_of
from megattn.training.checkpoints.storage import Folder
from megattn.training.schema import RunConfig
from megattn.training.stores import open_store

Keys = dict[str, Any]
# Under another value of one of these, the weights would not fit, or would fit and mean something else.
_FIXED = {f"model.{key}" for key in ("num_layers", "ffn_hidden_size", "post_norms")} | {
    f"model.attention.{key}"
    for key in (
        *("hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
        *("add_bias_linear", "add_qkv_bias", "qk_layernorm", "learnable_sinks", "layernorm_zero_centered_gamma"),
        *("attention_output_gate", "qk_norm_across_heads", "multi_latent_attention", "q_lora_rank", "kv_lora_rank"),
        *("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    )
}


def without_architecture(shipped: Keys) -> Keys:
    """Returns a shipped config without the keys that say what its model computes."""
    model = {key: value for key, value in shipped.get("model", {}).items() if key in NOT_ARCHITECTURE}
    layer = shipped.get("model", {}).get("attention", {})
    return shipped | {"model": model | {"attention": {key: layer[key] for key in NOT_ARCHITECTURE if key in layer}}}


def inherited(keys: Keys, given: Keys) -> Keys:
    """Returns an origin's keys, less those that make sense only beside a value that the user has replaced."""
    keys = copy.deepcopy(keys)
    data, attention = keys["data"], keys["model"]["attention"]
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


def check_weights_fit(keys: Keys, config: ModelConfig) -> None:
    """Raises if the user's keys describe a model that the origin's weights cannot fill."""
    before = model_config(keys["model"])
    changes = [f"{key} {change}" for key, change in differences(before, config).items() if key in _FIXED]
    if config.vocab_size is not None and config.vocab_size < keys["model"]["vocab_size"]:
        changes.append(f"model.vocab_size from {before.vocab_size} down to {config.vocab_size}")
    if changes:
        raise InputError(
            f"the weights of model.init_from {config.init_from} do not fit a config that changes "
            f"{', '.join(changes)}: remove {'that key' if len(changes) == 1 else 'those keys'}"
        )


def recorded_keys(location: str, name: str) -> Keys | None:
    """Returns the keys that the origin `name` gave to the run whose checkpoints are in `location`, if there is one."""
    for saved in reversed(saved_in(location)):
        if saved.recipe is not None and saved.recipe.config["model"]["init_from"] == name:
            return saved.recipe.inherited
    return None


def kept_on_resume(config: RunConfig) -> Keys:
    """Returns the keys that keep a resumed run's numbers as they were, where an earlier release had other defaults."""
    saved = saved_in(location_of(config.train.checkpoint_dir, config.output_dir))
    kept: Keys = {}
    if saved and not saved[-1].run.get("model.attention.chunk_by_document"):
        kept["model"] = {"attention": {"chunk_by_document": False}}
    if saved and not (saved[-1].recipe and saved[-1].recipe.config["train"].get("bfloat16_residual")):
        kept["train"] = {"bfloat16_residual": False}
    return kept


def saved_in(location: str) -> list[survey.Finished]:
    with contextlib.suppress(OSError, ValueError, ImportError):  # The run reports these when it claims the folder.
        return survey.survey(Folder(*open_store(location))).saved
    return []


def _section(keys: Any, *path: str) -> Keys:
    for name in path:
        keys = keys.get(name) if isinstance(keys, dict) else None
    return keys if isinstance(keys, dict) else {}
