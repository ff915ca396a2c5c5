"""The family of Hugging Face models. transformers is optional, so the code that needs it is in `_hf`."""

from __future__ import annotations

from typing import Any

from torch import nn

from megattn.swap import _adapters, _anatomy
from megattn.swap._family import Wanted
from megattn.swap._layer import layer_of, set_layer
from megattn.swap._overrides import Overrides

IMPLEMENTATION = "megattn"  # the name under which transformers knows this attention


class Transformers:
    takes_keywords = True

    def matches(self, module: nn.Module) -> bool:
        return _anatomy.calls_the_interface(module)

    def check(self, label: str, module: Any) -> None:
        if module.config.output_attentions:
            raise ValueError("megattn never holds the attention weights: set config.output_attentions to False")

    def overrides(self, module: Any) -> Overrides | None:
        """A model that was loaded with `attn_implementation="megattn"` is swapped, though it has no Layer."""
        if module.config._attn_implementation != IMPLEMENTATION:
            return None
        return {} if (layer := layer_of(module)) is None else layer.overrides

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        from megattn.swap._hf import install

        install(model, list(wanted), [module for module, overrides in wanted.items() if overrides is not None])
        for module, overrides in wanted.items():
            set_layer(module, overrides)
            _adapters.set_forward(module, None)
