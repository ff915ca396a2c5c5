"""Builds a class of transformers from its config.json, without its large weights, and draws their first values."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from megattn.common.errors import InputError
from megattn.common.imports import load_function
from megattn.integrations.transformers.saved_swap import KEY

Settings = dict[str, Any]
AUTO = "transformers:AutoModelForCausalLM"
# These say how a model was saved or is loaded, and nothing about what the trainer computes.
_IDLE = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "attn_implementation", "_attn_implementation")


def settings_in(raw: Settings) -> Settings:
    return {key: value for key, value in raw.items() if key not in (*_IDLE, KEY)}


def class_and_config(settings: Settings, reference: str | None) -> tuple[Any, Any]:
    kind = settings.get("model_type")
    cls: Any = None if reference is None or reference == AUTO else load_function("model.model_class", reference)
    if settings.get("quantization_config") or settings.get("quantization"):
        raise InputError("it is quantized, and training needs the full weights: name the model that it was made from")
    if reference is None and "AutoModelForCausalLM" in (settings.get("auto_map") or {}):
        raise InputError(
            "its auto_map names code of its own, which may compute anything: name that class in model.model_class, "
            f"or if it is a plain {kind}, set model.model_class={AUTO}"
        )
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise InputError(f"model.model_class is {reference}, which is no subclass of transformers.PreTrainedModel")
    of_config: Any = getattr(cls, "config_class", None)
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        of_kind = transformers.CONFIG_MAPPING["ministral" if kind == "mistral" and "layer_types" in settings else kind]
        is_whole = of_config is None or of_config is of_kind.sub_configs.get("text_config")
        of_config = of_kind if is_whole else of_config
    if of_config is None:
        raise InputError(
            f"its model_type is {kind}, which transformers {transformers.__version__} does not know: mend it, upgrade "
            "transformers, or name a class in model.model_class"
        )
    try:
        config = of_config.from_dict(of_config._decode_special_floats(copy.deepcopy(settings)))
    except Exception as error:  # A config's own checks can fail in any way.
        raise InputError(f"transformers rejects its config.json ({one_line(error)}): mend it") from None
    known: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (cls := cls or known.get(type(config), None)) is None:
        raise InputError(f"its model_type is {kind}, of which transformers has no causal language model: name another")
    return cls, config.get_text_config() if cls.config_class is config.sub_configs.get("text_config", 0) else config


def build(settings: Settings, reference: str | None) -> Any:
    """The buffers and the weights of one dimension get their constructors' values. The others are on `meta`."""
    cls, config = class_and_config(settings, reference)

    def emptied(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta or weight.dim() < 2 else nn.Parameter(weight.to("meta"), weight.requires_grad)

    try:
        with torch.device("cpu"), torch.random.fork_rng([]), register_module_parameter_registration_hook(emptied):
            torch.default_generator.manual_seed(0)
            return cls._from_config(config, dtype=torch.float32, attn_implementation="eager")
    except Exception as error:  # The model's own code can fail in any way.
        raise InputError(f"{cls.__name__} cannot be built from its config ({one_line(error)}): mend that") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def aliases_in(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a tied weight to its first."""
    firsts = {weight: name for name, weight in model.named_parameters()}
    return {name: firsts[x] for name, x in model.named_parameters(remove_duplicate=False) if firsts[x] != name}


def first_weights(model: Any, blocks: list[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Runs the class's own initialisation on one block at a time, and then on the rest. It uses the model up."""
    empty, aliases = dict(model.named_parameters()), aliases_in(model)
    owners = {name: x for name, x in model.named_modules() if isinstance(x, transformers.PreTrainedModel)}
    left = {name: x for name, x in model.state_dict(keep_vars=True).items() if name not in aliases}
    for prefix in (*(f"{block}." for block in blocks), ""):
        own = {name: left.pop(name) for name in list(left) if name.startswith(prefix)}
        for name in filter(lambda name: own[name].is_meta, own):
            own[name] = _put(model, name, torch.full(own[name].shape, math.nan))
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {prefix}".encode()))
            for name, module in reversed(list(model.named_modules())):  # A module may change what its children drew.
                if any(each.startswith(f"{name}.".lstrip(".")) for each in own):
                    owners[
                        max((x for x in owners if f"{name}.".startswith(f"{x}.".lstrip("."))), key=len)
                    ]._init_weights(module)
        for name, weight in own.items():
            if weight.isnan().any():
                raise InputError(f"the _init_weights of {type(model).__name__} leaves {name} unset: set it there")
            if name in empty:
                _put(model, name, torch.empty(weight.shape, device="meta"))
            yield name, weight.detach().float().view(weight.shape or 1)


def _put(model: nn.Module, name: str, values: Tensor) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, weight := nn.Parameter(values))
    return weight
