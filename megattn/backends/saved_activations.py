"""Keeps the results of attention's forward passes, so that a recomputed block need not run them again.

Selective checkpointing can do the same, but it is not offered by torch_xla's checkpoint, and it slows every operator.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from megattn.common.errors import InputError

Forward = Callable[[], Sequence[Tensor]]
Through = Callable[[Forward, bool], Sequence[Tensor]]  # The flag is false for what only prepares attention.
_through: ContextVar[Through | None] = ContextVar("megattn_kept", default=None)
_on_projections: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("megattn_projections", default=None)


class SavedActivations:
    """The results of one block's attention. The block runs once under `recording`, and then once under `replaying`."""

    def __init__(self) -> None:
        self._results: deque[list[Tensor]] = deque()
        self._has_attention = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _passing_through(self._record):
            yield
        if not self._has_attention:
            raise nothing_to_keep()

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        return _passing_through(lambda *_: self._results.popleft())

    def _record(self, forward: Forward, is_attention: bool) -> Sequence[Tensor]:
        self._has_attention |= is_attention
        with _passing_through(None):  # A ring keeps its own results, and not those of each hop.
            results = forward()
        self._results.append([x.detach() for x in results])
        return results


def replaced_by(outputs: Sequence[Tensor] | None) -> contextlib.AbstractContextManager[None]:
    """Inside, a forward op is not run, and has these outputs. With None it runs as usual."""
    return _passing_through(None if outputs is None else lambda *_: [x.detach() for x in outputs])


def nothing_to_keep() -> InputError:
    return InputError(
        "model.keep_attention needs the back end pallas or blockwise: "
        "name one in model.attention.backend, or set model.keep_attention=false"
    )


def is_keeping() -> bool:
    return _through.get() is not None


def run_or_replay(forward: Forward, is_attention: bool = True) -> Sequence[Tensor]:
    through = _through.get()
    return forward() if through is None else through(forward, is_attention)


def as_kept(projection: Tensor) -> Tensor:
    """The layer passes q, k and v through here, as [B, S, H, D]. They are kept in the order that the kernel reads.

    A hook on their module would end its direct projection on XLA.
    """
    change = None if torch.compiler.is_dynamo_compiling() else _on_projections.get()
    return projection if change is None else change(projection.transpose(1, 2)).transpose(1, 2)


@contextlib.contextmanager
def changing_projections(change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    token = _on_projections.set(change)
    try:
        yield
    finally:
        _on_projections.reset(token)


@contextlib.contextmanager
def _passing_through(through: Through | None) -> Iterator[None]:
    token = _through.set(through)
    try:
        yield
    finally:
        _through.reset(token)
