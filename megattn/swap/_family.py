"""What `swap_attention` needs to know about one kind of attention module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from megattn.swap._overrides import Overrides

Wanted = Mapping[Any, Overrides | None]  # each module's overrides, or None if it is to use its own attention


class Family(Protocol):
    """A kind of attention module, such as nanoGPT's. `_sites.FAMILIES` lists them all."""

    takes_keywords: bool  # The models of this family hand unknown keyword arguments down to their attention.

    def matches(self, module: nn.Module) -> bool:
        """Says whether the module is an attention module of this family."""

    def check(self, label: str, module: Any) -> None:
        """Raises unless megattn can compute exactly what this module does. It changes nothing."""

    def overrides(self, module: Any) -> Overrides | None:
        """Returns the module's overrides if it is swapped, and otherwise None."""

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        """Brings all of the model's modules of this family from any state to the wanted one."""
