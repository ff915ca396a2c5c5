"""Builds a swapped model's attention mask, which is an empty 4-D tensor that carries a description of the real mask.

The mask has to be a 4-D tensor, because that is the only kind that `generate()` and the models pass on unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from megattn.swap._hf import _adoption, _rules


@dataclass(eq=False)
class Description:
    arguments: dict[str, Any]  # the arguments of the mask interface, from which the stock mask can still be built
    rules: _rules.Rules | None  # None if the mask function could not be read
    real: Tensor | None  # [B, Sk], False for padding
    slot: int | Tensor  # the first query's index among the keys
    dropped: int  # the number of earlier keys that a sliding cache has dropped
    memo: dict[str, Any] = field(default_factory=dict)  # results that all the layers share, such as the ids
    rows: int | None = None  # how many of the last queries remain, if the model has cut the others off


class _Carrier(Tensor):
    """An empty tensor that carries a Description, and raises an error if a model computes with it.

    The description survives when checkpointing detaches the tensor, or when a hook moves it to another device.
    """

    megattn_description: Description
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _itself(self, *args: Any, **kwargs: Any) -> _Carrier:
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(
            "this model computes with its dense attention mask, which megattn does not build: "
            "use megattn.swap.restore(model), or another attn_implementation"
        )

    def __getitem__(self, index: Any) -> Tensor:
        """Gemma 4 keeps only the last queries for its layers that share keys, and cuts the mask to match."""
        whole = slice(None)
        parts = index if isinstance(index, tuple) and all(isinstance(part, slice) for part in index) else ()
        if len(parts) not in (3, 4) or any(part != whole for part in (*parts[:2], *parts[3:])):
            self._refuse()
        if (parts[2].stop, parts[2].step) != (None, None):
            self._refuse()
        cut, description = Tensor.__getitem__(self, index).as_subclass(_Carrier), self.megattn_description
        if cut.shape[2] == self.shape[2]:
            return self
        cut.megattn_description = replace(description, rows=cut.shape[2])
        return cut

    to = clone = contiguous = detach = _itself  # type: ignore[assignment]
    __add__ = __radd__ = __and__ = __rand__ = __invert__ = _refuse  # type: ignore[assignment]


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    """Returns an empty tensor that carries the mask's Description. This implements transformers' mask interface."""
    if rest.get("config") is not None:
        _adoption.adopt_caller(rest["config"])
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask must be [batch, length] or 4-D, got shape {tuple(attention_mask.shape)}")
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances the offset in place
    real = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is not None:
        real = real[:, kv_offset : kv_offset + kv_length].bool()
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
    arguments = {**sizes, **offsets, "mask_function": mask_function, "attention_mask": attention_mask, **rest}

    carrier = torch.empty(batch_size, 0, q_length, kv_length, dtype=rest.get("dtype"), device=rest.get("device"))
    if not torch.compiler.is_compiling():
        carrier = carrier.as_subclass(_Carrier)
    description = Description(arguments, _rules.read(mask_function), real, q_offset - kv_offset, kv_offset)
    carrier.megattn_description = description  # type: ignore[attr-defined]
    return carrier


def description_of(mask: Any) -> Description | None:
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[1]:
        return None
    if not hasattr(mask, "megattn_description"):
        _Carrier._refuse(mask)  # type: ignore[arg-type]
    description: Description = mask.megattn_description  # type: ignore[attr-defined]
    return description
