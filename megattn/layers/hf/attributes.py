"""Finds out which of a module's numbers matter, by changing them in a copy of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megattn.layers.hf.advice import KEEP_IT

Run = Callable[[], Tensor]


@contextlib.contextmanager
def changed(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Changes those of the attributes that the module, its indexer or its config has set."""
    owners = (module, *_indexers(module), module.config)
    old = [(owner, name, x) for owner in owners for name in values if (x := vars(owner).get(name)) is not None]
    for owner, name, value in old:
        vars(owner)[name] = type(value)(values[name])
    try:
        yield
    finally:
        for owner, name, value in old:
            vars(owner)[name] = value


def numbers_that_matter(module: Any, run: Run) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the numbers that shape this output, and the limits that it does not reach.

    A limit, such as a clip or a number of keys to select, changes the output when it shrinks but not when it grows.
    """
    spy, owners = _Spy(module.config), [module, *(x for x in _indexers(module) if hasattr(x, "config"))]
    try:
        for owner in owners:
            owner.config = spy
        before = run()
    finally:
        for owner in owners:
            owner.config = spy.config

    def matters(name: str, value: float) -> bool:
        with changed(module, {name: value}):
            return not torch.allclose(run(), before, rtol=0, atol=1e-5 * before.abs().max().item())

    active, limits = {}, {}
    held = {name: value for owner in (*_indexers(module), module) for name, value in vars(owner).items()}
    for name, value in (spy.read | held).items():
        if type(value) not in (int, float) or value <= 0:
            continue
        with contextlib.suppress(ValueError):  # The module no longer runs, so this was a size.
            if matters(name, value * 2):
                active[name] = value
            elif matters(name, 2 if isinstance(value, int) else min(value / 2, 0.5)):
                limits[name] = value
    return active, limits


def _indexers(module: Any) -> list[Any]:
    return [child for name, child in module.named_children() if name == "indexer"]


class _Spy:
    def __init__(self, config: Any) -> None:
        self.config, self.read = config, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return self.read.setdefault(name, getattr(self.config, name))


def dropout_fields(module: Any, run: Run) -> dict[str, float]:
    """Returns the rates that the module uses in training, and checks that training changes nothing else."""
    expected = run()
    try:
        module.train()
        with _DropoutLog() as log:
            out = run()
    finally:
        module.eval()
    rates = {"attention_dropout" if x.dim() == 4 else "output_dropout": rate for x, rate in log.calls}
    is_known = all(x.shape[-2:] == (out.shape[1],) * 2 if x.dim() == 4 else torch.equal(x, out) for x, _ in log.calls)
    if not is_known or len(rates) < len(log.calls) or not torch.equal(out, expected):
        raise ValueError(f"in training it does more than drop attention weights and outputs: {KEEP_IT}")
    return rates


class _DropoutLog(TorchFunctionMode):
    """Notes each dropout, and leaves it out."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, float]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.dropout:
            return func(*args, **kwargs or {})
        if kwargs["training"] and kwargs["p"]:
            self.calls.append((args[0], kwargs["p"]))
        return args[0]
