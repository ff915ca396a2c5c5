"""Questions about how a model is built, which are answered without running it or importing transformers."""

from __future__ import annotations

import dataclasses
import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def is_pretrained(module: Any) -> bool:
    """Says whether this is one of transformers' models. Such a model may hold others, such as a vision tower."""
    cls = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return cls is not None and issubclass(type(module), cls)


def is_config(value: Any) -> bool:
    cls = getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", None)
    return cls is not None and isinstance(value, cls)


def viewed(value: Any) -> Any:
    """Returns the config behind the view that an unswapped layer has of it, and any other value as it is."""
    return value.viewed if type(value).__name__ == "_StockView" else value


def calls_the_interface(module: nn.Module) -> bool:
    """Looks for transformers' attention interface in the module's forward, and in the base classes' that it calls."""
    if not hasattr(getattr(module, "config", None), "_attn_implementation"):
        return False
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(module).__mro__ if "forward" in vars(cls)]
    names = [getattr(getattr(forward, "__code__", None), "co_names", ()) for forward in forwards]
    for used in names:
        if "ALL_ATTENTION_FUNCTIONS" in used or "super" not in used:
            return "ALL_ATTENTION_FUNCTIONS" in used
    return False


def models_in_memory() -> list[Any]:
    """Returns every transformers model in this process. A module has no other way to find those that hold it."""
    cls = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return [each for each in gc.get_objects() if issubclass(type(each), cls) and "config" in vars(each)]


def own_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the model's modules by name, without those that belong to a transformers model inside it."""
    yield prefix, model
    for name, child in model.named_children():
        if not is_pretrained(child):
            yield from own_modules(child, f"{prefix}.{name}" if prefix else name)


def parameters_of(module: nn.Module) -> list[str]:
    """Returns the names of the parameters of the module's forward, in order, with ** for other keywords."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (AttributeError, ValueError):  # a TorchScript module has no signature, and may have no forward
        return []
    return ["**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters]


def reads_text(model: nn.Module) -> bool:
    return not {"input_ids", "inputs_embeds"}.isdisjoint(parameters_of(model))


def reached_by_ids(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that the model's ids describe. The ids of a text mean nothing to a tower for images."""
    towers = [x for x in model.modules() if is_pretrained(x) and not reads_text(x)] if reads_text(model) else []
    return set(model.modules()) - {module for tower in towers for _, module in own_modules(tower)}


def inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(outer + "."))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
