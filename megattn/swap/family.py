"""What the swap asks of a family of models, and the questions about a model that need no run of it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from megattn.common.imports import from_integrations
from megattn.swap.layer import Overrides, layer_of

Wanted = Mapping[Any, Overrides | None]  # each module's overrides, or None if it is to use its own attention

Plan = dict[str, Overrides]  # by module name, for the swapped layers only


@dataclass(frozen=True)
class DocumentLeak:
    """One way in which a model lets documents affect each other.

    Attributes:
        kind: "state" carries the contents of earlier tokens along, and so does "unswapped" unless a dense mask parts
            them. "count" counts tokens from the start of the row, and so does "positions" unless the call has
            position_ids. "length" depends on the longest document, and "switch" on whether that exceeds `harmless`.
        cause: The part of the model, and what it does.
        harmless: The most tokens that a row can have without any effect.
        token: The id of a token without which a row has no such effect.
    """

    kind: Literal["state", "unswapped", "count", "positions", "length", "switch"]
    cause: str
    harmless: int = 0
    token: int | None = None


class Family(ABC):
    """A kind of attention module, such as nanoGPT's. `integrations/families.py` lists those of other projects.

    The methods after `apply` are for a library that has models of its own, with configs and files.
    """

    takes_keywords = False  # The models of this family hand unknown keyword arguments down to their attention.
    is_sure = True  # Otherwise a module that holds other attention modules is taken for a wrapper around them.

    @abstractmethod
    def matches(self, module: nn.Module) -> bool:
        """Says whether the module is an attention module of this family."""

    @abstractmethod
    def check(self, label: str, module: Any) -> None:
        """Raises unless megattn can compute exactly what this module does. It changes nothing."""

    @abstractmethod
    def overrides(self, module: Any) -> Overrides | None:
        """Returns the module's overrides if it is swapped, and otherwise None."""

    @abstractmethod
    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        """Brings all of the model's modules of this family from any state to the wanted one."""

    def supports_segment_ids(self, module: nn.Module) -> bool:
        return layer_of(module) is not None

    def is_model(self, module: nn.Module) -> bool:
        """Says whether this is one of the library's models. Such a model may hold others, such as a vision tower."""
        return False

    def example_inputs(self, model: nn.Module, length: int, device: torch.device) -> dict[str, Any]:
        """Returns the keyword arguments for one row of text, for a model of the library."""
        return {}

    def stand_in_for(self, value: Any, memo: dict[int, Any]) -> Any:
        """Returns the copy of a module's attribute for a stand-in, or None if the attribute can be shared."""
        return None

    def known_leaks(self, model: nn.Module) -> list[DocumentLeak]:
        """Returns the leaks that the model's settings imply, and that no short row would show."""
        return []

    def dry_run(self, model: nn.Module, plan: Plan) -> None:
        """Raises if the model could not run with this plan. It changes nothing."""
        return None

    def save(self, model: nn.Module, modules: Mapping[str, Any], plan: Plan) -> None:
        """Notes the plan for the family's modules in whatever the library saves with the model."""
        return None

    def load(self, model: nn.Module, modules: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the overrides that were saved for each of the family's modules, if it has yet to be given them."""
        return {}


@functools.cache
def families() -> tuple[Family, ...]:
    return from_integrations("families", "FAMILIES")  # type: ignore[no-any-return]


def is_library_model(module: nn.Module) -> bool:
    """Says whether this is a library's own model. Such a model takes `input_ids`, `position_ids` and so on."""
    return any(family.is_model(module) for family in families())


def own_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the model's modules by name, without those that belong to a library's model inside it."""
    yield prefix, model
    for name, child in model.named_children():
        if not is_library_model(child):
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
    towers = [x for x in model.modules() if is_library_model(x) and not reads_text(x)] if reads_text(model) else []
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
