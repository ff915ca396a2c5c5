"""Carries the documents of a call from the model to its attention layers, bypassing the modules in between."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megattn.core.tensor_checks import check_parents
from megattn.hardware import xla_compat
from megattn.swap.documents import restarted_positions, restarting_positions
from megattn.swap.family import DocumentLeak, is_library_model, own_modules, parameters_of, reads_text, tensors_in
from megattn.swap.layer import KEEP_THE_RESULT, layer_of
from megattn.swap.leaks import Findings, Trees, leaks_in_settings, made_up_call, try_model

_Given = dict[str, Any]
# Some models pass none of these down to attention.
_OURS = ("segment_ids", "segment_parents")
_CARRIED = (*_OURS, "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
_CURED = ("positions", "length", "switch")  # the leaks that depend on position_ids
_STORED_NAMES = {"deaf": "unsupported", "crossings": "leaks", "of_transformers": "of_a_library"}  # in stored pickles
_UNTRIED = "the model could not be tried for leaks, which takes a call outside torch.compile and without a cache"


class _Slot:
    def __init__(self) -> None:
        self.given: _Given = {}


# The latest ids of a model whose position table has a hook. torch.compile fixes the shape of any tensor that it reaches
# through one of torch's own modules, such as that table, so the hook must find the ids somewhere else.
_for_tables = _Slot()


class SegmentIdContext:
    """Holds the ids of a model's current call. Two hooks on the model fill it, and the attention layers read it."""

    # A context in a stored pickle has only these defaults.
    parameters: Sequence[str] = ()
    leaks: Sequence[DocumentLeak] = ()
    layer: Any = None
    of_a_library = False
    has_tables = False
    layer_count = 1 << 30  # the attention modules that get its ids
    first_position: int | None = None  # None if this context does not fill in missing position_ids
    trees = Trees("it was pickled without a trial of trees, which megattn.swap_attention(model) makes")
    was_read_uncompiled = False
    is_untried = False  # No copy of the model could run, so the first call with ids tries the model itself.

    def __init__(
        self, model: nn.Module, supported: list[nn.Module], unsupported: dict[str, nn.Module], passes_on: bool
    ) -> None:
        # A library's model that has swapped layers finds its other layers among its leaks, and so takes ids
        # that hold a single document.
        inner = [each for each in model.modules() if is_library_model(each) and reads_text(each)]
        owned = [{module for _, module in own_modules(each)} for each in inner]
        covered = {module for own in owned if not own.isdisjoint(supported) for module in own}
        self.unsupported = [name for name, module in unsupported.items() if module not in covered]
        if is_library_model(
            model
        ):  # Outside its stacks of layers, it has attention only for images, as in a projector.
            self.unsupported = [name for name in self.unsupported if any(part.isdigit() for part in name.split("."))]
        self.passes_on, self.layer, self.layer_count = passes_on, supported[0], len(supported)
        self.parameters, self.of_a_library = parameters_of(model), is_library_model(model)
        self.leaks = leaks_in_settings(model, unsupported) if answers_for(model, supported) else []
        self.trees = Trees()
        self.by_thread: dict[int, _Given] = {}
        # This is the fallback for compiled code, which cannot tell threads apart, and for backward passes, which may
        # run on threads of their own.
        self.latest: _Given = {}
        self.handles = [
            model.register_forward_pre_hook(self.receive, with_kwargs=True),
            model.register_forward_hook(self.release, always_call=True),
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_STORED_NAMES.get(name, name): value for name, value in state.items()})

    def learn(self, model: nn.Module, findings: Findings) -> None:
        """Takes a trial's findings, and makes the model count positions within each document where that helps."""
        self.leaks = [*self.leaks, *findings.leaks]
        if findings.failure is not None:
            self.leaks.append(DocumentLeak("state", f"{_UNTRIED} ({findings.failure})"))
        self.trees = next((Trees(x.cause) for x in self.leaks if x.kind in ("state", "unswapped")), findings.trees)
        takes_positions = self.of_a_library and "position_ids" in self.parameters
        if takes_positions and any(x.kind in _CURED for x in self.leaks):
            self.first_position = findings.first_position
        for name in findings.tables:
            self.has_tables = True
            hook = functools.partial(self._restart, name)
            self.handles.append(model.get_submodule(name).register_forward_pre_hook(hook))

    def _try_itself(self, model: nn.Module, args: Any, kwargs: _Given) -> None:
        """The trial's own calls pass through this context too, so it must refuse nothing meanwhile."""
        tokens = next(tensors_in((args, kwargs)))
        plain = all(x is None or isinstance(x, Tensor | int | float | str) for x in (*args, *kwargs.values()))
        if not self.of_a_library and not (plain and tokens.dim() > 1 and tokens.shape[1] > 2):
            return  # A cache would grow. A later call may serve.
        own = args, {name: x for name, x in kwargs.items() if name not in _OURS}
        call = made_up_call(model, tokens.device) if self.of_a_library else own
        known, self.leaks, self.is_untried = self.leaks, [], False
        trees, self.trees = self.trees, Trees()
        modes = {module: module.training for module in model.modules()}
        overrides = {layer: layer.overrides for module in modes if (layer := layer_of(module)) is not None}
        try:
            for layer, each in overrides.items():
                layer.overrides = {name: x for name, x in each.items() if name in KEEP_THE_RESULT and call is own}
            with torch.no_grad():
                findings = try_model(model.eval(), call)
        except Exception as error:  # the user's code, which can fail in any way
            findings = Findings(failure=repr(error))
        finally:
            self.leaks, self.trees = known, trees  # An interrupted trial leaves the refusal in place.
            for module, training in modes.items():
                module.training = training
            for layer, each in overrides.items():
                layer.overrides = each
        self.leaks = [x for x in known if not x.cause.startswith(_UNTRIED)]
        self.learn(model, findings)

    def _restart(self, name: str, table: nn.Module, args: Any) -> Any:
        given = _for_tables.given if torch.compiler.is_dynamo_compiling() else self.read()
        return (restarted_positions(args[0], given, name), *args[1:])

    def ids_in(self, args: Any, kwargs: _Given) -> _Given:
        arguments = self._by_name(args, kwargs) if self.of_a_library else kwargs
        names = (*_CARRIED, "input_ids") if any(x.token is not None for x in self.leaks) else _CARRIED
        return {name: arguments[name] for name in names if arguments.get(name) is not None}

    def _by_name(self, args: Any, kwargs: _Given) -> _Given:
        return {**{name: args[place] for place, name in enumerate(self.parameters[: len(args)])}, **kwargs}

    def receive(self, model: nn.Module, args: Any, kwargs: _Given) -> tuple[Any, _Given]:
        given = self.ids_in(args, kwargs)
        if "segment_ids" in given and self.unsupported:
            raise ValueError(f"segment_ids would not reach {', '.join(self.unsupported)}: swap those layers too")
        if self.is_untried and given and not torch.compiler.is_compiling():
            self._try_itself(model, args, kwargs)
        self._keep(given, (*args, *kwargs.values()))
        argument, first = "position_ids", self.first_position
        if "segment_parents" in (received := given | received_ids(self.layer)):
            check_parents(received["segment_parents"], received.get("segment_ids"), 0)
            if self.trees.leak is not None:
                raise ValueError(f"this model cannot share prefixes: {self.trees.leak}; repeat the prefixes instead")
            if self.trees.argument is not None:
                argument, first = self.trees.argument, self.trees.first_position
        if first is not None and (arguments := self._by_name(args, kwargs)).get(argument) is None:
            tokens = arguments if self.of_a_library else {"input_ids": next(tensors_in((args, kwargs)))}
            if (positions := restarting_positions(received, tokens, first)) is not None:
                given["position_ids"], place = positions, self.parameters.index(argument)
                if place < len(args):
                    args = (*args[:place], positions, *args[place + 1 :])
                else:
                    kwargs = {**kwargs, argument: positions}
        takes_parents = "segment_parents" in self.parameters or (self.passes_on and "**" in self.parameters)
        dropped = _OURS[self.passes_on : 2 - takes_parents]
        return args, {name: x for name, x in kwargs.items() if name not in dropped}

    def _keep(self, given: _Given, inputs: Sequence[Any]) -> None:
        self.latest, self.was_read_uncompiled = given, False
        if self.has_tables:
            _for_tables.given = given
        if not torch.compiler.is_compiling():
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
        for x in tensors_in(output):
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


def answers_for(model: nn.Module, supported: Sequence[nn.Module]) -> bool:
    """Says whether the model has swapped layers for text that belong to no library's model inside it."""
    has_own = not {module for _, module in own_modules(model)}.isdisjoint(supported)
    return has_own and (not is_library_model(model) or reads_text(model))


def contexts_of(module: nn.Module) -> Sequence[SegmentIdContext]:
    """Returns the contexts of the swapped models around this attention module."""
    return getattr(module, "_megattn_inboxes", ())  # Stored pickles have the attribute under this name.


def context_in(model: nn.Module) -> SegmentIdContext | None:
    """The context is found through its hook, because torch.export forbids a new attribute on a model that it traces."""
    owners = [getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values()]
    return next((owner for owner in owners if isinstance(owner, SegmentIdContext)), None)


def received_ids(module: nn.Module) -> _Given:
    """Returns the ids with which the swapped models around this attention module were called."""
    given: _Given = {}
    for context in contexts_of(module):
        given.update(context.read())
    return given


def own_positions(module: nn.Module) -> bool:
    """Says whether the innermost library's model around the module got position_ids for its text."""
    inner = [context for context in contexts_of(module) if context.of_a_library][-1:]
    return any(
        "input_ids" in x.parameters and "position_ids" in x.parameters and "position_ids" in x.read() for x in inner
    )


def leaks_around(module: nn.Module) -> list[DocumentLeak]:
    return [leak for context in contexts_of(module) for leak in context.leaks]


def attach_context(
    model: nn.Module, supported: list[nn.Module], unsupported: dict[str, nn.Module], passes_on: bool
) -> SegmentIdContext | None:
    """Replaces the hooks that carry the ids into `model`, or only removes them if `supported` is empty.

    Args:
        supported: The attention modules that honour the ids.
        unsupported: The attention modules that would ignore the ids, by name.
        passes_on: Whether the model's forward gets `segment_ids` as well.
    """
    vars(model).pop("_megattn_inbox", None)  # a stored pickle has this attribute
    if (old := context_in(model)) is not None:
        for handle in old.handles:
            handle.remove()
        for module in model.modules():
            if others := [each for each in vars(module).pop("_megattn_inboxes", ()) if each is not old]:
                vars(module)["_megattn_inboxes"] = others
    for name, module in unsupported.items():
        for outer in vars(module).pop("_megattn_inboxes", ()):
            outer.unsupported.append(name)
    if not supported:
        return None
    context = SegmentIdContext(model, supported, unsupported, passes_on)
    for module in supported:
        vars(module)["_megattn_inboxes"] = [*contexts_of(module), context]
    return context
