"""Finds the ways in which a model lets packed documents affect each other, and refuses the calls that they spoil.

A trial changes the documents around one, and then moves that one to the start of the row. Neither may change its
outputs. Nor may a sibling between it and its prefix. The leaks that only long rows show are read from the model's
settings.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megattn.core.positions import positions_from_segments
from megattn.core.trees import path_positions
from megattn.swap.documents import packed_rows, positions_in, refuse_if, restarted_positions
from megattn.swap.family import DocumentLeak, families, is_library_model, own_modules, parameters_of, tensors_in
from megattn.swap.layer import layer_of

LENGTH = 9
_TOLERANCES = {4: 1e-3, 2: 3e-2}  # of the largest output, by the bytes in a number
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def leaks_in_settings(model: nn.Module, unsupported: Mapping[str, nn.Module]) -> list[DocumentLeak]:
    """Returns the leaks among the model's own modules. `unsupported` has the attention modules that get no ids."""
    own, maskers = dict(own_modules(model)).values(), [family for family in families() if family.takes_keywords]
    found = [
        DocumentLeak("unswapped" if any(x.matches(module) for x in maskers) else "state", f"{name} is not swapped")
        for name, module in unsupported.items()
        if module in own
    ]
    found += [leak for family in families() for leak in family.known_leaks(model)]
    # Leaks that differ only in their cause refuse the same calls, so the first of them is enough.
    return list({(x.kind, x.harmless, x.token): x for x in reversed(found)}.values())[::-1]


def refuse_packed(
    leaks: Sequence[DocumentLeak], ids: Tensor, real: Tensor | None, given: Mapping[str, Any], length: int
) -> None:
    """Raises an error if the documents in `ids` [B, S] would affect each other. `length` includes cached tokens."""
    for leak in leaks:
        if leak.kind == "positions" and given.get("position_ids") is not None:
            continue
        # A negative segment id is padding to attention, but a layer with a state takes that token in like any other.
        counted = real
        if leak.kind not in ("state", "unswapped") and given.get("segment_ids") is not None:
            counted = ids >= 0 if real is None else real & (ids >= 0)
        wrong = packed_rows(ids, counted)
        if leak.kind in ("length", "switch") and given.get("segment_parents") is not None:
            wrong = wrong & (torch.where(ids >= 0, positions_in(ids, given), 0).amax() >= leak.harmless)
        elif leak.kind in ("length", "switch"):
            wrong = wrong & _lengths_differ(leak, ids, counted, given.get("position_ids") is not None, length)
        elif leak.harmless:
            wrong = wrong & (torch.full_like(ids[:, 0], length, dtype=torch.long) > leak.harmless)
        if leak.token is not None:
            wrong = wrong & ((given["input_ids"] == leak.token).any(1) if "input_ids" in given else False)
        fix = "give each document a row of its own, with any padding in attention_mask"
        if leak.kind == "positions":
            fix = "pass position_ids that restart with each document"
        refuse_if(wrong, f"this call packs documents, which would not stay apart: {leak.cause}; {fix}")


def _lengths_differ(leak: DocumentLeak, ids: Tensor, real: Tensor | None, restarts: bool, length: int) -> Tensor:
    """Returns the rows with a document that would get other RoPE frequencies if it ran alone."""
    ids = ids if real is None else torch.where(real, ids, -1)
    sizes = positions_from_segments(ids) + positions_from_segments(ids.flip(1)).flip(1) + 1
    longest = torch.where(ids >= 0, sizes, 0).amax() if restarts else torch.full_like(sizes[0, 0], length)
    shorter = sizes <= leak.harmless if leak.kind == "switch" else sizes < longest
    return (shorter & (ids >= 0)).any(1) & (longest > leak.harmless)


class Trees(NamedTuple):
    """Says how a model follows the paths of segment_parents, or why it cannot."""

    leak: str | None = None
    argument: str | None = None  # of the model's forward, which takes the positions
    first_position: int = 0


class Findings(NamedTuple):
    """What a trial found. `first_position` and `tables` say how the model's positions can restart."""

    leaks: tuple[DocumentLeak, ...] = ()
    first_position: int = 0
    tables: tuple[str, ...] = ()  # the embeddings that are read by position
    failure: str | None = None  # why there was no trial
    trees: Trees = Trees()


class _Seen(NamedTuple):
    """One module's call, as far as it concerns the watched document."""

    name: str
    module: nn.Module
    inputs: list[Tensor]
    outputs: list[Tensor]


def made_up_call(model: Any, device: torch.device) -> _Arguments:
    """Returns one row of text, or of hidden states for a model that embeds no tokens."""
    for family in families():
        if family.is_model(model):
            return (), family.example_inputs(model, LENGTH, device)
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        return (torch.arange(LENGTH + 2, 2, -1, device=device)[None],), {}
    width = next(module.in_features for module in model.modules() if isinstance(module, nn.Linear))
    return (torch.randn(1, LENGTH, width, generator=torch.Generator().manual_seed(0)).to(device),), {}


def try_model(model: nn.Module, call: _Arguments) -> Findings:
    """Runs the trial with the shapes of `call`, whose first tensor holds the tokens. The model must be in eval mode."""
    findings = _try_documents(model, trial := _Trial(model, call))
    if spoiling := [leak for leak in findings.leaks if leak.kind != "positions"]:
        return findings._replace(trees=Trees(spoiling[0].cause))
    return findings._replace(trees=_try_trees(model, trial, findings))


def _try_trees(model: nn.Module, trial: _Trial, findings: Findings) -> Trees:
    """Finds a way to give the model positions under which a branch of a tree equals its path alone."""
    names = parameters_of(model)
    if is_library_model(model):
        ways = [Trees(None, "position_ids", findings.first_position)] if "position_ids" in names else [Trees()]
    else:  # Its name only says which arguments are worth a try.
        free = [name for name in names[len(trial.call[0]) :] if "pos" in name]
        ways = [*(Trees(None, name) for name in free), Trees()]
    alone = trial.run(joined=True)
    if alone[-1].outputs[0].itemsize < 4:
        return Trees("it could be tried only in half precision, whose rounding would hide a fault")
    for way in ways:
        positions = path_positions(trial.branched_ids, trial.parents) + way.first_position
        more: dict[str, Any] = {way.argument: positions} if way.argument else {}
        try:
            found = trial.run(branched=True, tables=findings.tables, **more)
            attention = [[x for x in seen if layer_of(x.module) or x is seen[-1]] for seen in (alone, found)]
            if not any(_differ(a.outputs, b.outputs) for a, b in zip(*attention, strict=True)):
                return way
            leak = f"{_culprit(alone, found) or 'its attention'} counts positions along the row"
        except Exception as error:  # the user's code, which can fail in any way
            leak = str(error)
    return Trees(leak)


def _try_documents(model: nn.Module, trial: _Trial) -> Findings:
    base = trial.run()
    if (culprit := _culprit(base, trial.run(others_changed=True))) is not None:
        return Findings((DocumentLeak("state", f"{culprit} carries state from token to token"),))
    of_a_library = is_library_model(model)
    tables = () if of_a_library else tuple(x.name for x in base if _is_read_by_position(x))
    if base[-1].outputs[0].itemsize < 4:  # Rounding would hide the answer, so any positions are made to restart.
        return Findings(
            (DocumentLeak("positions", "the model may count positions along the row"),) * of_a_library, 0, tables
        )
    alone = trial.run(moved=True)
    if (culprit := _culprit(base, alone)) is None:
        return Findings()
    cause = f"{culprit} counts positions from the start of the row"
    if tables and _culprit(trial.run(tables=tables), alone) is None:
        return Findings(tables=tables)
    if of_a_library and "position_ids" in parameters_of(model):
        # RoBERTa and its relatives keep the positions up to their padding token's id for padding.
        paddings = [getattr(module, "padding_idx", None) for module in model.modules()]
        for first in sorted({0, *(index + 1 for index in paddings if isinstance(index, int))}):
            if _culprit(trial.run(position_ids=positions_from_segments(trial.ids) + first), alone) is None:
                return Findings((DocumentLeak("positions", cause),), first)
    return Findings((DocumentLeak("count", cause),))


class _Trial:
    """Cuts each row into three documents, and watches the middle one."""

    def __init__(self, model: nn.Module, call: _Arguments) -> None:
        self.model, self.call = model, call
        self.tokens = next(tensors_in(call))
        self.shape = batch, length = tuple(self.tokens.shape[:2])
        self.start, self.stop = length // 3, length - length // 3
        index = torch.arange(length, device=self.tokens.device).repeat(batch, 1)
        self.ids = (index >= self.start).long() + (index >= self.stop)
        # In a tree, the third document comes before the watched one, and both continue the first.
        self.branched_ids = (index >= self.start).long() + (index >= 2 * self.start)
        self.parents = torch.tensor([[-1, 0, 0]], device=index.device)

    def run(
        self,
        others_changed: bool = False,
        moved: bool = False,
        joined: bool = False,
        branched: bool = False,
        tables: tuple[str, ...] = (),
        **more: Any,
    ) -> list[_Seen]:
        """Returns what each module did to the watched document, in the order in which they finished."""

        def changed(x: Any) -> Any:
            if not isinstance(x, Tensor) or x.shape[:2] != self.shape:
                return x
            if others_changed and x is self.tokens:
                return torch.where((self.ids == 1).view(*self.shape, *[1] * (x.dim() - 2)), x, x.roll(self.start, 1))
            if branched:
                return torch.cat([x[:, : self.start], x[:, self.stop :], x[:, self.start : self.stop]], 1)
            return x.roll(-self.start, 1) if moved else x

        def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if outputs := [x for x in self._watched(output, first) if x.is_floating_point()]:
                seen.append(_Seen(name, module, self._watched((args, kwargs), first), outputs))

        def restart(_: nn.Module, args: Any) -> Any:
            return restarted_positions(args[0], given, "the table")

        seen, first, (args, kwargs) = list[_Seen](), 0 if moved else self.start * (1 + branched), self.call
        given = {"segment_ids": self.ids // 2 if joined else self.ids}
        given = {"segment_ids": self.branched_ids, "segment_parents": self.parents} if branched else given
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name), with_kwargs=True))
                if name in tables:
                    hooks.enter_context(module.register_forward_pre_hook(restart))
            own = {name: x if branched else changed(x) for name, x in (given | more).items()}
            self.model(*map(changed, args), **{name: changed(x) for name, x in kwargs.items()} | own)
        if not seen:
            raise ValueError("none of its modules returned a value for each token")
        return seen

    def _watched(self, value: Any, first: int) -> list[Tensor]:
        (batch, length), found = self.shape, []
        for x in tensors_in(value):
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
