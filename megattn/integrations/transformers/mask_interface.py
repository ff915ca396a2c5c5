"""Builds a swapped model's attention mask, which is an empty 4-D tensor that carries a description of the real mask.

The mask has to be a 4-D tensor, because that is the only kind that `generate()` and the models pass on unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from megattn.integrations.transformers.mask_rules import Rules, read_rules


@dataclass(eq=False)
class Description:
    arguments: dict[str, Any]  # the arguments of the mask interface, from which the stock mask can still be built
    rules: Rules | None  # None if the mask function could not be read
    real: Tensor | None  # [B, Sk], False for padding
    slot: int | Tensor  # the first query's index among the keys
    dropped: int  # the number of earlier keys that a sliding cache has dropped
    memo: dict[str, Any] = field(default_factory=dict)  # results that all the layers share, such as the ids
    rows: int | None = None  # how many of the last queries remain, if the model has cut the others off

    def of_last(self, rows: int) -> Description:
        return Description(self.arguments, self.rules, self.real, self.slot, self.dropped, self.memo, rows)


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

    to = clone = contiguous = detach = _itself  # type: ignore[assignment]
    __add__ = __radd__ = __and__ = __rand__ = __invert__ = __getitem__ = _refuse  # type: ignore[assignment]


class _Cuttable(_Carrier):
    """A carrier that can be cut down to its last queries, as Gemma 4 does for its layers that share keys.

    torch.compile ignores a tensor's own `__getitem__`, so this has to be a `__torch_function__`. That makes every use
    of the tensor slower, and so the other models do without it.
    """

    __getitem__ = Tensor.__getitem__  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is not Tensor.__getitem__:
            return result
        mask, index = args
        parts = index if isinstance(index, tuple) and all(isinstance(part, slice) for part in index) else ()
        limits = [(part.start if axis != 2 else None, part.stop, part.step) for axis, part in enumerate(parts)]
        if len(parts) < 3 or any(limit is not None for each in limits for limit in each):
            mask._refuse()
        if not parts[2].start:
            return mask
        cut = result.as_subclass(_Cuttable)
        cut.megattn_description = mask.megattn_description.of_last(result.shape[2])
        return cut


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    **rest: Any,
) -> Any:
    """Returns an empty tensor that carries the mask's Description. This implements transformers' mask interface."""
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
    shares_keys = getattr(rest.get("config"), "num_kv_shared_layers", 0)
    if not torch.compiler.is_compiling() or (shares_keys and torch.compiler.is_dynamo_compiling()):
        carrier = carrier.as_subclass(_Cuttable if shares_keys else _Carrier)
    description = Description(arguments, read_rules(mask_function), real, q_offset - kv_offset, kv_offset)
    carrier.megattn_description = description  # type: ignore[attr-defined]
    return carrier


def description_of(mask: Any) -> Description | None:
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[1]:
        return None
    if hasattr(mask, "megattn_description"):
        return mask.megattn_description  # type: ignore[no-any-return]
    # torch.export traces with plain tensors. There, a mask that was cut is a view of the whole one.
    whole: Any = getattr(mask, "_base", None)
    if (
        not torch.compiler.is_compiling()
        or not hasattr(whole, "megattn_description")
        or whole.shape[3] != mask.shape[3]
    ):
        _Carrier._refuse(mask)  # type: ignore[arg-type]
    description: Description = whole.megattn_description
    return description if mask.shape[2] == whole.shape[2] else description.of_last(mask.shape[2])
