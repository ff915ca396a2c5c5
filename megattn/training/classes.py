"""Completes the config of a run whose model is a class of transformers, and refuses what that class cannot do."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megattn.common.errors import InputError, suggest
from megattn.config.loader import Draft
from megattn.config.merging import merged
from megattn.config.schema import RunConfig
from megattn.integrations.transformers import classes, described
from megattn.integrations.transformers.trial import facts_of
from megattn.models.config import KEEPS, OF_A_CLASS, ModelConfig, model_config

Keys = dict[str, Any]


def config_of_a_class(draft: Draft, keys: Keys) -> RunConfig:
    """`keys` are those of the model that the run takes its config from, if there is one."""
    origin, given = keys.get("model", {}), draft.select("model.transformers")
    if origin and origin.get("transformers") is None:
        raise InputError(
            "model.transformers and model.model_class are for a class of transformers, and this run starts from "
            "megattn's own GPT: write that out with `megattn export`, and name the folder"
        )
    if given is not None and not isinstance(given, DictConfig):
        raise InputError(f"model.transformers must be a mapping of keys of config.json, got {given!r}")
    before = origin.get("transformers", {})
    own: Any = {} if given is None else OmegaConf.to_container(given, resolve=True)
    settings, reference = merged(before, own), draft.select("model.model_class", origin.get("model_class"))
    changes = described.changes_of(model_config(origin)) if origin else None
    try:
        _check_known([key for key in own if key not in before], settings, reference)
        model = described.keys_of(settings, reference, changes) | {key: origin[key] for key in origin.keys() & {"lora"}}
    except InputError as error:
        raise InputError(f"model.transformers: {error}") from None
    data = keys.get("data", {}) | ({} if facts_of(settings, reference).leak is None else {"pack": False})
    config = draft.build({"model": model, "data": data})
    for key in _foreign(draft.given().get("model", {})):
        raise InputError(
            f"model.{key} is for megattn's own GPT, and this is a class of transformers: remove it, and set the "
            "class's own key under model.transformers"
        )
    if config.model.transformers is None:
        raise InputError("model.transformers is null, but megattn's own GPT cannot compute this model: remove the key")
    described.overrides_of(config.model)
    return config


def _foreign(keys: Any, prefix: str = "") -> Iterator[str]:
    for key, value in keys.items() if isinstance(keys, dict) else ():
        if key not in (*OF_A_CLASS, *KEEPS, "scan_layers"):  # ModelConfig takes the last two only if they are false.
            yield prefix + key
        elif key == "attention":
            yield from _foreign(value, "attention.")
        elif key in ("layer_pattern", "layer_changes") and value:
            for number, layer in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _foreign(layer, f"{key}.{number}.")


def _check_known(keys: Iterable[Any], settings: Keys, reference: str | None) -> None:
    """A config of transformers accepts any key. One that its classes' code never mentions can have no effect."""
    cls, config = classes.class_and_config(settings, reference)
    modules = {sys.modules[each.__module__] for each in (*cls.__mro__, *type(config).__mro__)}
    code = "".join(inspect.getsource(x) for x in modules if str(getattr(x, "__file__", "")).endswith(".py"))
    for key in keys:
        if not re.search(rf"\b{re.escape(str(key))}\b", code) and key not in config.sub_configs:
            known = [name for name in config.to_dict() if name != key]
            raise InputError(f"{cls.__name__} has no key {key}; {suggest(str(key), known)}")


def check_run(model: ModelConfig, config: RunConfig, device: str, ranks: int) -> None:
    """Raises unless this class, which may be a teacher, can take part in the run. `ranks` are those of torchrun."""
    facts, length, mesh = facts_of(model.transformers or {}, model.model_class), config.data.seq_length, config.mesh
    limit = min(facts.limits, default=length)
    for applies, problem in (
        (facts.leak and config.data.pack, f"would let packed documents leak, since {facts.leak}: set data.pack=false"),
        (
            length > limit,
            f"takes rows of {limit} tokens, since {facts.limits.get(limit)}: lower data.seq_length {length}",
        ),
        (
            config.data.has_preferences and not facts.has_trees,
            "gives other results if two answers share their prompt, as they do in DPO: remove data.chosen_key",
        ),
        (
            facts.varying and (device in ("xla", "tpu") or ranks > 1),
            f"gives the tensors in {facts.varying} shapes that follow the data: train it in one process on cpu or cuda",
        ),
        (facts.experts and device == "tpu", "has experts, which need torch_xla on a TPU: set device=xla"),
        (config.train.compile and device != "xla", "cannot be compiled block by block: set train.compile=false"),
        (ranks > 1 and mesh.tensor * mesh.context > 1, "has no tensor or context axis under torchrun: use mesh.fsdp"),
        (
            config.reorders_tokens or (mesh.context > 1 and mesh.context_chunk_size),
            "keeps its tokens in order: set mesh.context_chunk_size=null, and for a GPT context_strategy=ulysses",
        ),
    ):
        if applies:
            raise InputError(f"{facts.name} {problem}")
