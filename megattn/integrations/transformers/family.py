"""transformers' models as a family to swap. The library is optional, so whatever needs it is imported late."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from megattn.integrations.transformers import IMPLEMENTATION
from megattn.swap.family import DocumentLeak, Family, Plan, Wanted, own_modules, parameters_of
from megattn.swap.layer import Overrides, layer_of, set_layer
from megattn.swap.registered import set_forward


class Transformers(Family):
    takes_keywords = True

    def matches(self, module: nn.Module) -> bool:
        cls: Any = type(module)
        return hasattr(getattr(module, "config", None), "_attn_implementation") and _calls_the_interface(cls)

    def check(self, label: str, module: Any) -> None:
        if module.config.output_attentions:
            raise ValueError("megattn never holds the attention weights: set config.output_attentions to False")

    def overrides(self, module: Any) -> Overrides | None:
        """A module whose config names megattn counts as swapped, even before it has a Layer."""
        if module.config._attn_implementation != IMPLEMENTATION:
            return None
        return {} if (layer := layer_of(module)) is None else layer.overrides

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        from megattn.integrations.transformers.install import install

        install(model, list(wanted), [module for module, overrides in wanted.items() if overrides is not None])
        for module, overrides in wanted.items():
            set_layer(module, overrides)
            set_forward(module, None)

    def supports_segment_ids(self, module: nn.Module) -> bool:
        """An unswapped layer does too, through its mask, once any layer with its config is swapped."""
        return super().supports_segment_ids(module) or hasattr(module, "_megattn_stock")

    def is_model(self, module: nn.Module) -> bool:
        return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")

    def example_inputs(self, model: Any, length: int, device: torch.device) -> dict[str, Any]:
        special = [x for name, x in vars(model.config).items() if name.endswith("token_id")]
        tokens = torch.tensor([[x for x in range(3, 64) if x not in special][:length][::-1]], device=device)
        inputs = {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False}
        return {name: x for name, x in inputs.items() if name in parameters_of(model)}

    def stand_in_for(self, value: Any, memo: dict[int, Any]) -> Any:
        config = value.viewed if _is_a(value, "megattn.integrations.transformers.saved_swap", "StockView") else value
        if not _is_a(config, "transformers.configuration_utils", "PreTrainedConfig"):
            return None
        config = copy.deepcopy(config, memo)
        config._attn_implementation_internal = config._experts_implementation_internal = "eager"
        return config

    def known_leaks(self, model: Any) -> list[DocumentLeak]:
        found = []
        for name, module in own_modules(model):
            if type(capacity := getattr(module, "expert_capacity", None)) is int:
                found.append(
                    DocumentLeak("count", f"{name} shares its experts' capacity among a row's tokens", capacity)
                )
            if getattr(module, "token_dropout", False) is True and hasattr(module, "mask_token_id"):
                token: Any = module.mask_token_id
                found.append(
                    DocumentLeak("count", f"token_dropout scales {name} by the row's masked tokens", token=token)
                )
        if self.is_model(model):
            found += _of_rope(model.config, getattr(model.config, "rope_parameters", None))
        return found

    def dry_run(self, model: nn.Module, plan: Plan) -> None:
        from megattn.integrations.transformers.install import dry_run

        dry_run(model, plan)

    def save(self, model: nn.Module, modules: Mapping[str, Any], plan: Plan) -> None:
        if any(map(self.is_model, model.modules())):
            from megattn.integrations.transformers.saved_swap import write_swap

            write_swap(model, modules, plan)

    def load(self, model: nn.Module, modules: Mapping[str, Any]) -> dict[str, Any]:
        from megattn.integrations.transformers.saved_swap import read_swap

        return read_swap(model, modules)


TRANSFORMERS = Transformers()


def _is_a(value: Any, module: str, name: str) -> bool:
    """No value can have a class from a module that was never imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(value), cls)


@functools.lru_cache(1024)
def _calls_the_interface(cls: type) -> bool:
    """Says whether the class's forward uses the attention interface, or that of a base class which it calls."""
    for forward in (inspect.unwrap(vars(each)["forward"]) for each in cls.__mro__ if "forward" in vars(each)):
        used = (
            {name for names in inspect.getclosurevars(forward) for name in names} if inspect.isfunction(forward) else ()
        )
        if "ALL_ATTENTION_FUNCTIONS" in used or "super" not in used:
            return "ALL_ATTENTION_FUNCTIONS" in used
    return False


def _of_rope(config: Any, rope: Any) -> list[DocumentLeak]:
    """RoPE depends only on distances, except in these variants. Each type of layer may have settings of its own."""
    if not isinstance(rope, Mapping):
        return []
    found = [leak for each in rope.values() for leak in _of_rope(config, each)]
    kind, original = str(rope.get("rope_type")), rope.get("original_max_position_embeddings", 0)
    if rope.get("llama_4_scaling_beta"):
        found.append(DocumentLeak("positions", "llama_4_scaling_beta scales each query by its position", original))
    if "dynamic" in kind or kind == "longrope":
        limit = original if kind == "longrope" else config.max_position_embeddings
        cause = f"rope_type {kind!r} takes its frequencies from the longest document, once that is over {limit} tokens"
        found.append(DocumentLeak("switch" if kind == "longrope" else "length", cause, limit))
    return found
