"""Finds out whether a swapped model lets packed documents affect each other, by running it.

The trial changes the documents around one, and then moves that one to the start of the row. Neither may change its
outputs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megattn.core.positions import positions_from_segments
from megattn.swap import _anatomy, _positions
from megattn.swap._crossings import Crossing

LENGTH = 9
_TOLERANCES = {4: 1e-3, 2: 3e-2}  # of the largest output, by the bytes in a number
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Leaks(NamedTuple):
    """What a trial found. `first_position` and `tables` say how the model's positions can restart."""

    crossings: tuple[Crossing, ...] = ()
    first_position: int = 0
    tables: tuple[str, ...] = ()  # the embeddings that are read by position
    failure: str | None = None  # why there was no trial


class _Seen(NamedTuple):
    """One module's call, as far as it concerns the watched document."""

    name: str
    module: nn.Module
    inputs: list[Tensor]
    outputs: list[Tensor]


def made_up_call(model: Any, device: torch.device) -> _Arguments:
    """Returns one row of text, or of hidden states for a model that embeds no tokens."""
    random, pretrained = torch.Generator().manual_seed(0), _anatomy.is_pretrained(model)
    if not pretrained and not any(isinstance(module, nn.Embedding) for module in model.modules()):
        width = next(module.in_features for module in model.modules() if isinstance(module, nn.Linear))
        return (torch.randn(1, LENGTH, width, generator=random).to(device),), {}
    special = [x for name, x in vars(model.config).items() if name.endswith("token_id")] if pretrained else []
    tokens = torch.tensor([[token for token in range(3, 64) if token not in special][:LENGTH][::-1]], device=device)
    if not pretrained:
        return (tokens,), {}
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False}
    return (), {name: x for name, x in inputs.items() if name in _anatomy.parameters_of(model)}


def try_model(model: nn.Module, call: _Arguments) -> Leaks:
    """Runs the trial with the shapes of `call`, whose first tensor holds the tokens. The model must be in eval mode."""
    trial = _Trial(model, call)
    base = trial.run()
    if (culprit := _culprit(base, trial.run(others_changed=True))) is not None:
        return Leaks((Crossing("state", f"{culprit} carries state from token to token"),))
    pretrained = _anatomy.is_pretrained(model)
    tables = () if pretrained else tuple(x.name for x in base if _is_read_by_position(x))
    if base[-1].outputs[0].itemsize < 4:  # Rounding would hide the answer, so any positions are made to restart.
        return Leaks((Crossing("positions", "the model may count positions along the row"),) * pretrained, 0, tables)
    alone = trial.run(moved=True)
    if (culprit := _culprit(base, alone)) is None:
        return Leaks()
    cause = f"{culprit} counts positions from the start of the row"
    if tables and _culprit(trial.run(tables=tables), alone) is None:
        return Leaks(tables=tables)
    if pretrained and "position_ids" in _anatomy.parameters_of(model):
        # RoBERTa and its relatives keep the positions up to their padding token's id for padding.
        paddings = [getattr(module, "padding_idx", None) for module in model.modules()]
        for first in sorted({0, *(index + 1 for index in paddings if isinstance(index, int))}):
            if _culprit(trial.run(position_ids=positions_from_segments(trial.ids) + first), alone) is None:
                return Leaks((Crossing("positions", cause),), first)
    return Leaks((Crossing("count", cause),))


class _Trial:
    """Cuts each row into three documents, and watches the middle one."""

    def __init__(self, model: nn.Module, call: _Arguments) -> None:
        self.model, self.call = model, call
        self.tokens = next(_anatomy.tensors_in(call))
        self.shape = batch, length = tuple(self.tokens.shape[:2])
        self.start, self.stop = length // 3, length - length // 3
        index = torch.arange(length, device=self.tokens.device).repeat(batch, 1)
        self.ids = (index >= self.start).long() + (index >= self.stop)

    def run(
        self, others_changed: bool = False, moved: bool = False, tables: tuple[str, ...] = (), **more: Any
    ) -> list[_Seen]:
        """Returns what each module did to the watched document, in the order in which they finished."""

        def changed(x: Any) -> Any:
            if not isinstance(x, Tensor) or x.shape[:2] != self.shape:
                return x
            if others_changed and x is self.tokens:
                return torch.where((self.ids == 1).view(*self.shape, *[1] * (x.dim() - 2)), x, x.roll(self.start, 1))
            return x.roll(-self.start, 1) if moved else x

        def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if outputs := [x for x in self._watched(output, first) if x.is_floating_point()]:
                seen.append(_Seen(name, module, self._watched((args, kwargs), first), outputs))

        def restart(_: nn.Module, args: Any) -> Any:
            return _positions.restarted(args[0], self.ids, "the table")

        seen, first, (args, kwargs) = list[_Seen](), 0 if moved else self.start, self.call
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name), with_kwargs=True))
                if name in tables:
                    hooks.enter_context(module.register_forward_pre_hook(restart))
            kwargs = {name: changed(x) for name, x in (kwargs | {"segment_ids": self.ids} | more).items()}
            self.model(*map(changed, args), **kwargs)
        if not seen:
            raise ValueError("none of its modules returned a value for each token")
        return seen

    def _watched(self, value: Any, first: int) -> list[Tensor]:
        (batch, length), found = self.shape, []
        for x in _anatomy.tensors_in(value):
            axis = 1 if x.shape[:2] in ((batch, length), (1, length)) else 0 if x.shape[:1] == (length,) else None
            if axis is not None:
                found.append(x.narrow(axis, first, self.stop - self.start).clone())
        return found


def _culprit(first: list[_Seen], second: list[_Seen]) -> str | None:
    """If the last outputs differ, names the first module that made different outputs of the same inputs."""
    if not _differ(first[-1].outputs, second[-1].outputs):
        return None
    origins: Iterator[_Seen] = (
        a
        for a, b in zip(first, second, strict=False)
        if _differ(a.outputs, b.outputs) and not _differ(a.inputs, b.inputs)
    )
    found = next(origins, first[-1])
    return f"{found.name or 'the model'} ({type(found.module).__name__})"


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    for a, b in zip(first, second, strict=False):
        if a.shape == b.shape and a.is_floating_point() and a.numel():
            limit = _TOLERANCES.get(a.itemsize, _TOLERANCES[4]) * a.nan_to_num(0, 0, 0).abs().max()
            if a.isnan().any():
                raise ValueError("it gave NaN")
            if ((a - b).abs() > limit).any():
                return True
    return False


def _is_read_by_position(seen: _Seen) -> bool:
    return isinstance(seen.module, nn.Embedding) and bool(seen.inputs) and bool((seen.inputs[0].diff() == 1).all())
