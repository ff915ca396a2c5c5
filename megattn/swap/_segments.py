"""Carries the documents of a call from the model to its attention layers, bypassing the modules in between."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megattn.hardware import xla_compat
from megattn.swap import _anatomy, _crossings, _leaks, _positions
from megattn.swap._layer import layer_of
from megattn.swap._overrides import KEEP_THE_RESULT

_Given = dict[str, Any]
# Some transformers models pass none of these down to attention.
_CARRIED = ("segment_ids", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
_CURED = ("positions", "length", "switch")  # the crossings that depend on position_ids
_UNTRIED = "the model could not be tried for leaks, which takes a call outside torch.compile and without a cache"


class _Slot:
    def __init__(self) -> None:
        self.given: _Given = {}


# The latest ids of a model whose position table has a hook. torch.compile fixes the shape of any tensor that it reaches
# through one of torch's own modules, such as that table, so the hook must find the ids somewhere else.
_for_tables = _Slot()


class _Inbox:
    """Holds the ids of a model's current call. Two hooks on the model fill it, and the attention layers read it."""

    # An inbox in an older pickle has only these defaults.
    parameters: Sequence[str] = ()
    crossings: Sequence[_crossings.Crossing] = ()
    of_transformers = False
    has_tables = False
    came_late = False  # The hooks were added while the current call ran, so `release` will not run for it.
    first_position: int | None = None  # None if this inbox does not fill in missing position_ids
    was_read_uncompiled = False
    is_untried = False  # No copy of the model could run, so the first call with ids tries the model itself.

    def __init__(self, model: nn.Module, hearing: list[nn.Module], deaf: dict[str, nn.Module], passes_on: bool) -> None:
        # A transformers model that has swapped layers finds its other layers among its crossings, and so takes ids
        # that hold a single document.
        inner = [each for each in model.modules() if _anatomy.is_pretrained(each) and _anatomy.reads_text(each)]
        owned = [{module for _, module in _anatomy.own_modules(each)} for each in inner]
        covered = {module for own in owned if not own.isdisjoint(hearing) for module in own}
        self.deaf = [name for name, module in deaf.items() if module not in covered]
        if _anatomy.is_pretrained(
            model
        ):  # Outside its stacks of layers, such a model has attention only for images, as in a projector.
            self.deaf = [name for name in self.deaf if any(part.isdigit() for part in name.split("."))]
        self.passes_on, self.layer = passes_on, hearing[0]
        self.parameters, self.of_transformers = _anatomy.parameters_of(model), _anatomy.is_pretrained(model)
        self.crossings = _crossings.of_settings(model, deaf) if answers_for(model, hearing) else []
        self.by_thread: dict[int, _Given] = {}
        # This is the fallback for compiled code, which cannot tell threads apart, and for backward passes, which may
        # run on threads of their own.
        self.latest: _Given = {}
        self.handles = [
            model.register_forward_pre_hook(self.receive, with_kwargs=True),
            model.register_forward_hook(self.release, always_call=True),
        ]

    def learn(self, model: nn.Module, leaks: _leaks.Leaks, restart_positions: bool = True) -> None:
        """Takes a trial's findings, and makes the model count positions within each document where that helps."""
        self.crossings = [*self.crossings, *leaks.crossings]
        if leaks.failure is not None:
            self.crossings.append(_crossings.Crossing("state", f"{_UNTRIED} ({leaks.failure})"))
        takes_positions = self.of_transformers and "position_ids" in self.parameters
        if restart_positions and takes_positions and any(x.kind in _CURED for x in self.crossings):
            self.first_position = leaks.first_position
        for name in leaks.tables:
            self.has_tables = True
            hook = functools.partial(self._restart, name)
            self.handles.append(model.get_submodule(name).register_forward_pre_hook(hook))

    def _try_itself(self, model: nn.Module, args: Any, kwargs: _Given) -> None:
        """The trial's own calls pass through this inbox too, so it must refuse nothing meanwhile."""
        tokens = next(_anatomy.tensors_in((args, kwargs)))
        plain = all(x is None or isinstance(x, Tensor | int | float | str) for x in (*args, *kwargs.values()))
        if not self.of_transformers and not (plain and tokens.dim() > 1 and tokens.shape[1] > 2):
            return  # A cache would grow. A later call may serve.
        own = args, {name: x for name, x in kwargs.items() if name != "segment_ids"}
        call = _leaks.made_up_call(model, tokens.device) if self.of_transformers else own
        known, self.crossings, self.is_untried = self.crossings, [], False
        modes = {module: module.training for module in model.modules()}
        overrides = {layer: layer.overrides for module in modes if (layer := layer_of(module)) is not None}
        try:
            for layer, each in overrides.items():
                layer.overrides = {name: x for name, x in each.items() if name in KEEP_THE_RESULT and call is own}
            with torch.no_grad():
                leaks = _leaks.try_model(model.eval(), call)
        except Exception as error:  # the user's code, which can fail in any way
            leaks = _leaks.Leaks(failure=repr(error))
        finally:
            self.crossings = known  # An interrupted trial leaves the refusal in place.
            for module, training in modes.items():
                module.training = training
            for layer, each in overrides.items():
                layer.overrides = each
        self.crossings = [x for x in known if not x.cause.startswith(_UNTRIED)]
        self.learn(model, leaks)

    def _restart(self, name: str, table: nn.Module, args: Any) -> Any:
        given = _for_tables.given if torch.compiler.is_dynamo_compiling() else self.read()
        return (_positions.restarted(args[0], given.get("segment_ids"), name), *args[1:])

    def ids_in(self, args: Any, kwargs: _Given) -> _Given:
        arguments = self._by_name(args, kwargs) if self.of_transformers else kwargs
        names = (*_CARRIED, "input_ids") if any(x.token is not None for x in self.crossings) else _CARRIED
        return {name: arguments[name] for name in names if arguments.get(name) is not None}

    def _by_name(self, args: Any, kwargs: _Given) -> _Given:
        return {**{name: args[place] for place, name in enumerate(self.parameters[: len(args)])}, **kwargs}

    def receive(self, model: nn.Module, args: Any, kwargs: _Given) -> tuple[Any, _Given]:
        given = self.ids_in(args, kwargs)
        if "segment_ids" in given and self.deaf:
            raise ValueError(f"segment_ids would not reach {', '.join(self.deaf)}: swap those layers too")
        if self.is_untried and given and not torch.compiler.is_compiling():
            self._try_itself(model, args, kwargs)
        self.keep(given, (*args, *kwargs.values()))
        if self.first_position is not None and "position_ids" not in given:
            positions = _positions.restarting(received(self.layer), self._by_name(args, kwargs), self.first_position)
            if positions is not None:
                given["position_ids"], place = positions, self.parameters.index("position_ids")
                if place < len(args):
                    args = (*args[:place], positions, *args[place + 1 :])
                else:
                    kwargs = {**kwargs, "position_ids": positions}
        return args, kwargs if self.passes_on else {name: x for name, x in kwargs.items() if name != "segment_ids"}

    def keep(self, given: _Given, inputs: Sequence[Any], came_late: bool = False) -> None:
        self.latest, self.came_late, self.was_read_uncompiled = given, came_late, False
        if self.has_tables:
            _for_tables.given = given
        if not torch.compiler.is_compiling():
            if not came_late:
                self.by_thread[threading.get_ident()] = given
            if any(isinstance(x, Tensor) and x.device.type == "xla" for x in inputs):
                xla_compat.allow_checkpointing()

    def release(self, model: nn.Module, args: Any, output: Any) -> None:
        """Clears the ids after the forward pass, and arranges to restore them when this call's backward pass starts.

        The backward pass needs the ids because activation checkpointing runs the layers again. A compiled graph holds
        its own, and can set no hook. But if some layer ran outside it, the graph is broken already.
        """
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
            self.latest = {}  # torch.export is tracing, and its fake tensors must not stay in the model
        elif not torch.compiler.is_compiling():
            self._keep_for_backward(output)
        elif self.was_read_uncompiled:
            _uncompiled(self._keep_for_backward, output)

    def _keep_for_backward(self, output: Any) -> None:
        recall = functools.partial(self._recall, self.by_thread.pop(threading.get_ident(), self.latest))
        for x in _anatomy.tensors_in(output):
            if x.grad_fn is not None:
                x.grad_fn.register_prehook(recall)
        self.latest = {}

    def read(self) -> _Given:
        if torch.compiler.is_compiling():
            return self.latest
        self.was_read_uncompiled = True
        return self.by_thread.get(threading.get_ident(), self.latest)

    def _recall(self, given: _Given, gradients: Any) -> None:
        self.latest = given
        # torch has no public way to run code after a backward pass; its own DDP and FSDP use this one.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(self, "latest", {}))


@torch.compiler.disable
def _uncompiled(function: Any, *args: Any) -> None:
    function(*args)


def answers_for(model: nn.Module, hearing: Sequence[nn.Module]) -> bool:
    """Says whether the model has swapped layers for text that belong to no transformers model inside it."""
    has_own = not {module for _, module in _anatomy.own_modules(model)}.isdisjoint(hearing)
    return has_own and (not _anatomy.is_pretrained(model) or _anatomy.reads_text(model))


def inboxes_of(module: nn.Module) -> Sequence[_Inbox]:
    """Returns the inboxes of the swapped models around this attention module."""
    return getattr(module, "_megattn_inboxes", ())


def inbox_in(model: nn.Module) -> _Inbox | None:
    """The inbox is found through its hook, because torch.export forbids a new attribute on a model that it traces."""
    owners = [getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values()]
    return next((owner for owner in owners if isinstance(owner, _Inbox)), None)


def received(module: nn.Module) -> _Given:
    """Returns the ids with which the swapped models around this attention module were called."""
    given: _Given = {}
    for inbox in inboxes_of(module):
        given.update(inbox.read())
    return given


def own_positions(module: nn.Module) -> bool:
    """Says whether the innermost transformers model around the module got position_ids for its text."""
    inner = [inbox for inbox in inboxes_of(module) if inbox.of_transformers][-1:]
    return any(
        "input_ids" in x.parameters and "position_ids" in x.parameters and "position_ids" in x.read() for x in inner
    )


def crossings_around(module: nn.Module) -> list[_crossings.Crossing]:
    return [crossing for inbox in inboxes_of(module) for crossing in inbox.crossings]


def listen(model: nn.Module, hearing: list[nn.Module], deaf: dict[str, nn.Module], passes_on: bool) -> _Inbox | None:
    """Replaces the hooks that carry the ids into `model`, or only removes them if `hearing` is empty.

    Args:
        hearing: The attention modules that honour the ids.
        deaf: The attention modules that would ignore the ids, by name.
        passes_on: Whether the model's forward gets `segment_ids` as well.
    """
    vars(model).pop("_megattn_inbox", None)  # an older pickle has this attribute
    if (old := inbox_in(model)) is not None:
        for handle in old.handles:
            handle.remove()
        for module in model.modules():
            if others := [each for each in vars(module).pop("_megattn_inboxes", ()) if each is not old]:
                vars(module)["_megattn_inboxes"] = others
    for name, module in deaf.items():
        for outer in vars(module).pop("_megattn_inboxes", ()):
            outer.deaf.append(name)
    if not hearing:
        return None
    inbox = _Inbox(model, hearing, deaf, passes_on)
    for module in hearing:
        vars(module)["_megattn_inboxes"] = [*inboxes_of(module), inbox]
    return inbox
