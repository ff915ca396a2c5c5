"""Carries `segment_ids=` from a call of the model to its attention layers, bypassing the modules in between."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_Given = dict[str, Any]
_CARRIED = ("segment_ids", "position_ids")  # some transformers models do not pass position_ids down to attention


class _Inbox:
    """Holds the ids of a model's current call. Two hooks on the model fill it, and the attention layers read it."""

    def __init__(self, model: nn.Module, deaf: list[str], passes_on: bool) -> None:
        self.deaf, self.passes_on = deaf, passes_on
        self.by_thread: dict[int, _Given] = {}
        # This is the fallback for compiled code, which cannot tell threads apart, and for backward passes, which may
        # run on threads of their own.
        self.latest: _Given = {}
        self.handles = (
            model.register_forward_pre_hook(self.receive, with_kwargs=True),
            model.register_forward_hook(self.release, always_call=True),
        )

    def receive(self, model: nn.Module, args: Any, kwargs: _Given) -> tuple[Any, _Given]:
        given = {name: kwargs[name] for name in _CARRIED if kwargs.get(name) is not None}
        if "segment_ids" in given and self.deaf:
            raise ValueError(f"segment_ids would not reach {', '.join(self.deaf)}: swap those layers too")
        self.latest = given
        if not torch.compiler.is_compiling():
            self.by_thread[threading.get_ident()] = given
        return args, kwargs if self.passes_on else {name: x for name, x in kwargs.items() if name != "segment_ids"}

    def release(self, model: nn.Module, args: Any, output: Any) -> None:
        """Clears the ids after the forward pass, and arranges to restore them when this call's backward pass starts.

        The backward pass needs the ids because activation checkpointing runs the layers again.
        """
        if torch.compiler.is_compiling():
            return  # no hook can be set here, so the ids stay until the next call
        recall = functools.partial(self._recall, self.by_thread.pop(threading.get_ident(), self.latest))
        for x in tensors_in(output):
            if x.grad_fn is not None:
                x.grad_fn.register_prehook(recall)
        self.latest = {}

    def read(self) -> _Given:
        return self.latest if torch.compiler.is_compiling() else self.by_thread.get(threading.get_ident(), self.latest)

    def _recall(self, given: _Given, gradients: Any) -> None:
        self.latest = given
        # torch has no public way to run code after a backward pass; its own DDP and FSDP use this one.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(self, "latest", {}))


def received(module: nn.Module) -> _Given:
    """Returns the ids with which the swapped models around this attention module were called."""
    given: _Given = {}
    for inbox in getattr(module, "_megattn_inboxes", ()):
        given.update(inbox.read())
    return given


def listen(model: nn.Module, hearing: list[nn.Module], deaf: dict[str, nn.Module], passes_on: bool) -> None:
    """Replaces the hooks that carry the ids into `model`, or only removes them if `hearing` is empty.

    Args:
        hearing: The attention modules that honour the ids.
        deaf: The attention modules that would ignore the ids, by name.
        passes_on: Whether the model's forward gets `segment_ids` as well.
    """
    if (old := vars(model).pop("_megattn_inbox", None)) is not None:
        for handle in old.handles:
            handle.remove()
    for name, module in deaf.items():
        for outer in vars(module).pop("_megattn_inboxes", ()):
            outer.deaf.append(name)
    if hearing:
        inbox = vars(model)["_megattn_inbox"] = _Inbox(model, list(deaf), passes_on)
        for module in hearing:
            others = [each for each in getattr(module, "_megattn_inboxes", ()) if each is not old]
            vars(module)["_megattn_inboxes"] = [*others, inbox]


def listens(model: nn.Module) -> bool:
    return "_megattn_inbox" in vars(model)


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
