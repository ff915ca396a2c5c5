"""Runs a model again from one attention layer on. Whatever comes before that returns what it returned the last time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megattn.swap.family import tensors_in

Run = Callable[[], Any]  # calls the model on one batch


class _Stop(BaseException):
    """Ends a run early. The model's own handlers must not catch it."""


class Replay:
    """The steps of a model are its largest modules that hold at most one of the attention layers."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._steps = list(dict.fromkeys(_steps_in(model, set(layers), model)))
        self._step_of = (
            {layer: next(x for x in self._steps if layer in x.modules()) for layer in layers} if self._steps else {}
        )
        self._calls: list[tuple[nn.Module, Any]] = []
        self.is_exact = bool(self._steps)

    def record(self, run: Run) -> Any:
        def noted(number: int, step: nn.Module, forward: Run) -> Any:
            output = forward()
            if waiting:  # Nothing after the last layer is ever left out.
                self._calls.append((step, _copied(output)))
            waiting.discard(step)
            return output

        self._calls, waiting = [], set(self._step_of.values())
        with self._through(noted):
            return run()

    def start_at(self, layer: nn.Module, run: Run) -> Any:
        own = self._step_of.get(layer) if self.is_exact else None
        first = next((number for number, (step, _) in enumerate(self._calls) if step is own), 0)
        with self._through(lambda n, _, forward: _copied(self._calls[n][1]) if n < first else forward()):
            return run()

    def verify(self, run: Run, output: Any) -> None:
        """Runs each step alone. A model whose steps also pass values on by other ways will always run whole."""

        def alone(own: int, number: int, step: nn.Module, forward: Run) -> Any:
            if number < own:
                return _copied(self._calls[number][1])
            found = forward()
            if own < len(self._calls):
                self.is_exact = step is self._calls[own][0] and _are_close(found, self._calls[own][1])
                raise _Stop
            return found

        for own in range(len(self._calls) + 1):
            try:
                with contextlib.suppress(_Stop), self._through(functools.partial(alone, own)):
                    self.is_exact = self.is_exact and _are_close(run(), output)
            except Exception:  # the user's code, which can fail in any way without what an earlier step leaves behind
                self.is_exact = False

    @contextlib.contextmanager
    def _through(self, handle: Callable[[int, nn.Module, Run], Any]) -> Iterator[None]:
        """Hands each call of a step to `handle`, with its number. One that lies within another does not count."""
        count, depth = 0, 0

        def call(step: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal count, depth
            if depth:
                return forward(*args, **kwargs)
            count, depth = count + 1, 1
            try:
                return handle(count - 1, step, functools.partial(forward, *args, **kwargs))
            finally:
                depth = 0

        own = {step: vars(step).get("forward") for step in self._steps}
        try:
            for step in self._steps:
                vars(step)["forward"] = functools.wraps(step.forward)(functools.partial(call, step, step.forward))
            yield
        finally:
            for step, forward in own.items():
                vars(step).pop("forward", None)
                vars(step).update({} if forward is None else {"forward": forward})


def _steps_in(module: nn.Module, layers: set[nn.Module], model: nn.Module) -> Iterator[nn.Module]:
    is_container = module is model or type(module).forward is nn.Module.forward
    if not is_container and len(layers.intersection(module.modules())) <= 1:
        yield module
    elif module not in layers:
        for child in module.children():
            yield from _steps_in(child, layers, model)


def _copied(output: Any) -> Any:
    """Later modules may write to it."""
    return tree_map_only(Tensor, Tensor.clone, output)


def _are_close(one: Any, other: Any) -> bool:
    pairs = zip(tensors_in(one), tensors_in(other), strict=True)
    return all(bool(torch.isclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True).all()) for a, b in pairs)
