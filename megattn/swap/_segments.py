"""Lets a swapped model take `segment_ids=`, whatever its forward's signature, by way of two hooks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megattn.swap._layer import Layer

_Ids = list[Tensor | None]  # for each layer


class _Receiver:
    def __init__(self, model: nn.Module, layers: list[Layer], deaf: list[str], passes_on: bool) -> None:
        self.layers, self.deaf, self.passes_on = layers, deaf, passes_on
        self.outer: _Ids = [None] * len(layers)  # what a swapped model around this one has handed down
        self.handles = (
            model.register_forward_pre_hook(self.receive, with_kwargs=True),
            model.register_forward_hook(self.release, always_call=True),
        )

    def receive(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.outer = [layer.segment_ids for layer in self.layers]
        ids = kwargs.get("segment_ids")
        if ids is not None and self.deaf:
            raise ValueError(f"segment_ids would not reach {', '.join(self.deaf)}: swap those layers too")
        if ids is not None:
            self._hand_down([ids] * len(self.layers))
        return args, kwargs if self.passes_on else {name: x for name, x in kwargs.items() if name != "segment_ids"}

    def release(self, model: nn.Module, args: Any, output: Any) -> None:
        """Activation checkpointing runs the layers again, so this call's ids return when its backward pass starts."""
        if not torch.compiler.is_compiling():
            recall = functools.partial(self._recall, [layer.segment_ids for layer in self.layers])
            for x in tensors_in(output):
                if x.grad_fn is not None:
                    x.grad_fn.register_prehook(recall)
        self._hand_down(self.outer)

    def _recall(self, ids: _Ids, gradients: Any) -> None:
        self._hand_down(ids)
        # torch has no public way to run code after a backward pass; its own DDP and FSDP use this one.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._hand_down([None] * len(ids)))

    def _hand_down(self, ids: _Ids) -> None:
        for layer, own in zip(self.layers, ids, strict=True):
            layer.segment_ids = own


def listen(model: nn.Module, layers: list[Layer], deaf: list[str], passes_on: bool) -> None:
    """With no layers, takes the hooks away.

    Args:
        deaf: The names of the attention modules that would not see the ids.
        passes_on: Whether the model's forward gets the ids as well.
    """
    if (old := vars(model).pop("_megattn_receiver", None)) is not None:
        for handle in old.handles:
            handle.remove()
    if layers:
        vars(model)["_megattn_receiver"] = _Receiver(model, layers, deaf, passes_on)


def listens(model: nn.Module) -> bool:
    return "_megattn_receiver" in vars(model)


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
