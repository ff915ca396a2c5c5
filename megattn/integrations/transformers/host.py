"""Finds what a module's model hands it. The module alone knows neither its mask nor its RoPE angles.

The model is rebuilt from the module's config with no weights, and runs only as far as the module's place in it.
"""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import causal_mask_function, eager_mask

from megattn.integrations.transformers.mask_rules import read_rules
from megattn.integrations.transformers.parts import KEEP_IT

_IMPLEMENTATION = "megattn_mask_probe"
_IDENTITY = ("layer_idx", "is_causal", "is_decoder", "is_cross_attention")
FAR = 1 << 21  # the furthest position that is tried


class Arguments(NamedTuple):
    """What the module gets in one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, module: nn.Module, hidden: Tensor) -> Tensor:
        if "hidden_states" in self.kwargs:
            out = module(*self.args, **self.kwargs | {"hidden_states": hidden})
        else:
            out = module(hidden, *self.args[1:], **self.kwargs)
        return out if isinstance(out, Tensor) else out[0]  # type: ignore[no-any-return]

    def mask_fields(self) -> dict[str, Any]:
        """Returns the fields of AttentionConfig that give the module's mask."""
        rules = read_rules(self._mask_function())
        if rules is None or rules.documents is not None:
            raise ValueError(f"its model's attention_mask is neither full, causal, a window nor chunks: {KEEP_IT}")
        left, right = (-1 if side is None else side for side in (rules.left, rules.right))
        fields: dict[str, Any] = {} if right == 0 else {"causal": False}
        fields |= {"chunk_size": rules.chunk_size} if rules.chunk_size else {}
        return fields | ({"window_size": (left, right)} if left >= 0 or right > 0 else {})

    def _mask_function(self) -> Callable[..., Any]:
        for value in (*self.args, *self.kwargs.values()):
            whole = getattr(value, "_base", None)  # Gemma 4 hands some layers a slice with all of the mask's rows.
            for mask in (value, whole) if whole is not None and whole.shape == value.shape else (value,):
                if hasattr(mask, "mask_function"):
                    return mask.mask_function  # type: ignore[no-any-return]
        counts = self.kwargs.get("attention_mask")
        if isinstance(counts, Tensor) and counts.dim() == 2 and counts.tolist() == [list(range(counts.shape[1]))]:
            return causal_mask_function  # An indexer gets the number of keys that each token may choose among.
        raise ValueError(f"its model builds the attention_mask by hand, so a long row's mask is unknown: {KEEP_IT}")


class _Arrived(BaseException):
    """Stops the model. No `except Exception` in the model catches it."""


class Host:
    def __init__(self, module: nn.Module) -> None:
        if not isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            raise ValueError(f"it has no transformers config, which says what mask and RoPE it gets: {KEEP_IT}")
        if config._attn_implementation == "megattn":
            raise ValueError("it may carry overrides from megattn.swap_attention: convert it before the swap")
        AttentionMaskInterface.register(_IMPLEMENTATION, _labelled_mask)
        failures = []
        for kind in _model_classes(module):
            for as_tuple in (False, True):
                try:
                    if (model := _skeleton(kind, module, as_tuple)) is None:
                        break
                    self._model = model
                    self.arguments(torch.arange(2))
                    return
                except Exception as error:
                    failures.append(f"{kind.__name__} does not reach it without weights ({error!r})")
        failures.append(f"no model of {type(config).__name__} has such a module with layer_idx {_identity(module)[0]}")
        raise ValueError(f"{failures[0]}, so its mask and RoPE are unknown: {KEEP_IT}")

    def arguments(self, positions: Tensor) -> Arguments:
        """Returns the module's arguments for one document with these positions.

        Whatever the model derives from its weights or hidden states is NaN, so a module that uses it fails the trial.
        """
        shape = (1, len(positions))
        try:
            self._model(
                input_ids=torch.ones(shape, dtype=torch.long),
                attention_mask=torch.ones(shape, dtype=torch.long),  # Without it, a jump would start a new document.
                position_ids=positions[None],
                use_cache=False,
            )
        except _Arrived as arrived:
            return Arguments(*arrived.args)
        raise ValueError("the module is not called for plain text")


def eager_copy(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    return config


def _labelled_mask(mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    options["allow_is_bidirectional_skip"] = False
    mask: Any = eager_mask(mask_function=mask_function, **options)
    mask.mask_function = mask_function
    return mask  # type: ignore[no-any-return]


def _identity(module: nn.Module) -> list[Any]:
    return [getattr(module, name, None) for name in _IDENTITY]


def _model_classes(module: Any) -> list[type[PreTrainedModel]]:
    """Returns the models for the module's config, with the barest first. Remote code defines its own beside it."""
    homes = [sys.modules[kind.__module__] for kind in type(module).__mro__ if kind.__module__ in sys.modules]
    kinds = [
        kind
        for home in dict.fromkeys(homes)
        for kind in vars(home).values()
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and kind.forward is not nn.Module.forward
    ]
    fitting = [kind for kind in kinds if isinstance(module.config, kind.config_class or ())]
    fitting += [named] if isinstance(named := MODEL_MAPPING.get(type(module.config), None), type) else []
    return sorted(
        dict.fromkeys(fitting), key=lambda kind: ("For" in kind.__name__, not kind.__name__.endswith("Model"))
    )


def _skeleton(kind: type[PreTrainedModel], module: Any, as_tuple: bool) -> nn.Module | None:
    """Returns the model, or None if it has no twin of the module. Its other blocks only hand their input on."""
    with torch.device("meta"):
        model = kind(eager_copy(module.config)).eval()
    twins = [
        name
        for name, each in model.named_modules()
        if type(each) is not nn.Module and isinstance(module, type(each)) and _identity(each) == _identity(module)
    ]
    if not twins:
        return None
    if len(twins) > 1 and _identity(module)[0] is None:
        raise ValueError("the module has no layer_idx to say which layer it is")
    twin = model.get_submodule(twins[0])
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList) and twin in each.modules())
    skipped = [block for block in next(stacks, ()) if twin not in block.modules()]
    _fill(model, {id(each) for block in skipped for each in block.modules()})
    for each in model.modules():
        if isinstance(config := getattr(each, "config", None), PreTrainedConfig):
            config._attn_implementation = _IMPLEMENTATION
    twin.forward = _arrive
    for block in skipped:
        block.forward = functools.partial(_skip, as_tuple)
    return model


def _arrive(*args: Any, **kwargs: Any) -> None:
    if (kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]).dim() != 3:
        raise ValueError("the hidden states are not [batch, length, hidden]")
    raise _Arrived(args, kwargs)


def _skip(as_tuple: bool, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (hidden_states, None) if as_tuple else hidden_states


def _fill(model: PreTrainedModel, skipped: set[int]) -> None:
    """Gives each parameter one NaN as its storage, and has the model recompute buffers such as RoPE's frequencies."""
    nan = torch.full((), math.nan, dtype=torch.float32)
    for each in model.modules():
        if id(each) in skipped:
            continue
        buffers, parameters = list(each.named_buffers(recurse=False)), list(each.named_parameters(recurse=False))
        for name, x in buffers:
            setattr(each, name, torch.full(x.shape, math.nan if x.is_floating_point() else 0, dtype=x.dtype))
        if buffers and next(each.parameters(), None) is None:
            model._init_weights(each)  # type: ignore[no-untyped-call]
        for name, x in parameters:
            setattr(each, name, nn.Parameter(nan.expand(x.shape), requires_grad=False))
