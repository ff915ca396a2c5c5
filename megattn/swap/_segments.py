"""Carries `segment_ids=` from a call of the model to its attention layers, past the forwards in between."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_Given = dict[str, Any]
_CARRIED = ("segment_ids", "position_ids")  # some transformers families keep position_ids from their attention


class _Inbox:
    def __init__(self) -> None:
        self.given: _Given = {}


class _Receiver:
    """Two hooks on the model, which fill its layers' inboxes for the length of a call."""

    def __init__(self, model: nn.Module, inboxes: list[_Inbox], deaf: list[str], passes_on: bool) -> None:
        self.inboxes, self.deaf, self.passes_on = inboxes, deaf, passes_on
        self.outer = self._contents()  # what a swapped model around this one has handed down
        self.handles = (
            model.register_forward_pre_hook(self.receive, with_kwargs=True),
            model.register_forward_hook(self.release, always_call=True),
        )

    def receive(self, model: nn.Module, args: Any, kwargs: _Given) -> tuple[Any, _Given]:
        self.outer = self._contents()
        given = {name: kwargs[name] for name in _CARRIED if kwargs.get(name) is not None}
        if "segment_ids" in given and self.deaf:
            raise ValueError(f"segment_ids would not reach {', '.join(self.deaf)}: swap those layers too")
        self._fill([{**outer, **given} for outer in self.outer])
        return args, kwargs if self.passes_on else {name: x for name, x in kwargs.items() if name != "segment_ids"}

    def release(self, model: nn.Module, args: Any, output: Any) -> None:
        """Activation checkpointing runs the layers again, so this call's ids return when its backward pass starts."""
        if not torch.compiler.is_compiling():
            recall = functools.partial(self._recall, self._contents())
            for x in tensors_in(output):
                if x.grad_fn is not None:
                    x.grad_fn.register_prehook(recall)
        self._fill(self.outer)
        self.outer = [{} for _ in self.inboxes]

    def _recall(self, contents: list[_Given], gradients: Any) -> None:
        self._fill(contents)
        # torch has no public way to run code after a backward pass; its own DDP and FSDP use this one.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._fill([{} for _ in contents]))

    def _contents(self) -> list[_Given]:
        return [inbox.given for inbox in self.inboxes]

    def _fill(self, contents: list[_Given]) -> None:
        for inbox, given in zip(self.inboxes, contents, strict=True):
            inbox.given = given


def received(module: nn.Module) -> _Given:
    """What the model around this attention module was called with."""
    inbox: _Inbox | None = getattr(module, "_megattn_inbox", None)
    return {} if inbox is None else inbox.given


def listen(model: nn.Module, hearing: list[nn.Module], deaf: dict[str, nn.Module], passes_on: bool) -> None:
    """Sets the hooks up anew, or takes them away.

    Args:
        hearing: The attention modules that honour the ids.
        deaf: The others, by name.
        passes_on: Whether the model's forward gets `segment_ids` as well.
    """
    if (old := vars(model).pop("_megattn_receiver", None)) is not None:
        for handle in old.handles:
            handle.remove()
    for module in deaf.values():
        vars(module).pop("_megattn_inbox", None)
    if inboxes := [vars(module).setdefault("_megattn_inbox", _Inbox()) for module in hearing]:
        vars(model)["_megattn_receiver"] = _Receiver(model, inboxes, list(deaf), passes_on)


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
