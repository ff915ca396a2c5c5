"""Writes the mask, documents, softcap and score formula of a call as the two mods that FlexAttention takes.

Both are recorded once as straight-line torch code, so that torch.compile never has to look into a Mask or a Formula.
They read their tensors from a dictionary, and so serve every batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from megattn.backends.flex import selection
from megattn.core import torch_compat
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.core.settings import Settings
from megattn.formulas.graph import Array, Library
from megattn.masks.pairs import Pairs
from megattn.masks.queries import layouts_in
from megattn.masks.selection import Chosen, chosen_in

_DTYPES = {"bool": torch.bool, "int": torch.int32, "float": torch.float32}
Stage = Literal["only", "first", "second"]
_SAFE = 2.0**126
_STEP = 32.0  # After `Shift.factor`, distinct scores lie at least this far apart. It exceeds the log of any length.


class Form(NamedTuple):
    """Everything that the mods' code depends on."""

    settings: Settings
    has_ids: bool
    has_offset: bool
    axes: tuple[tuple[int, ...], ...]  # along which each captured input varies
    stage: Stage = "only"
    heads_per_choice: int = 1  # the query heads that share a row of the selection

    def reads_pairs(self) -> bool:
        """Says whether some tensor is indexed by both the query and the key."""
        pairs = zip(self.settings.captured, self.axes, strict=True)
        by_pair = [kind.along == "diagonal" or (2 in axes and 3 in axes) for kind, axes in pairs]
        return True in by_pair or len(chosen_in(self.settings.mask)) + len(layouts_in(self.settings.mask)) > 0


def operands_of(call: Call, layouts: list[Tensor]) -> tuple[Form, dict[str, Tensor]]:
    """Returns the mods' form and the tensors that they read. Lengths are tensors, so a new one needs no new code."""
    settings, k_len = call.settings, call.keys.k_len
    operands = {f"layout_{place}": table for place, table in enumerate(layouts)}
    if call.operands.q_ids is not None and call.operands.k_ids is not None:
        ids = (
            _for_metal(call.operands.q_ids, call.operands.k_ids)
            if call.q.is_mps
            else (call.operands.q_ids, call.operands.k_ids)
        )
        operands["q_ids"], operands["k_ids"] = (x.contiguous() for x in ids)
    offset = k_len - settings.placed(call.q.shape).q_len
    has_offset = True if settings.mask is not None and offset != 0 else False  # noqa: SIM210  (it may be symbolic)
    if has_offset:
        operands["offset"] = call.q.new_full((1,), offset, dtype=torch.int32)
    if any(each.along == "diagonal" for each in settings.captured):
        operands["last_key"] = call.q.new_full((1,), k_len - 1, dtype=torch.int32)
    if settings.key_shard is not None and (shard := settings.shard) is not None:  # One program serves a ring's hops.
        for name, first in (("first_query", shard.first_query), ("first_key", settings.key_shard.first_key)):
            operands[name] = call.q.new_full((1,), first, dtype=torch.int32)
        settings = settings.at_any_hop()
    axes = tuple([tuple([axis for axis in range(4) if x.shape[axis] > 1]) for x in call.operands.captured])
    for place, x in enumerate(call.operands.captured):
        operands[f"captured_{place}"] = x.reshape([x.shape[axis] for axis in axes[place]] or [1]).contiguous()
    sharing = 1
    if (starts := call.operands.selection) is not None:
        sharing = int(call.q.shape[1] // starts.shape[1])
        for chosen in chosen_in(settings.mask):
            operands[f"selected_{chosen.first_column}"] = selection.as_bits(starts, chosen, k_len)
    if call.q.is_mps:  # Metal takes no symbolic size in a mod
        for x in operands.values():
            torch_compat.fix_shape(x)
    return Form(settings, call.operands.q_ids is not None, has_offset, axes, "only", sharing), operands


def _for_metal(q_ids: Tensor, k_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Metal compares ids as float32, and compiles their shape in. So each id is replaced by its rank, and the rows are
    padded to a power of two.
    """
    ordered = k_ids.sort(1).values

    def ranks(ids: Tensor) -> Tensor:
        rank = torch.searchsorted(ordered, ids.contiguous()).clamp(max=ordered.shape[1] - 1)
        known = (ordered.gather(1, rank) == ids) & (ids >= 0)
        length = int(ids.shape[1])
        return F.pad(torch.where(known, rank, -1).int(), (0, max(1 << (length - 1).bit_length(), 1024) - length))

    return ranks(q_ids), ranks(k_ids)


class Mods(NamedTuple):
    """The two mods. Each takes FlexAttention's arguments and then the dictionary of tensors."""

    mask: Callable[..., Tensor]
    score: Callable[..., Tensor]


def recorded(form: Form) -> Mods:
    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array, operands: Array) -> Array:
        return _Reader(form, (b, h, q_idx, kv_idx), operands).visible()

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array, operands: Array) -> Array:
        return _Reader(form, (b, h, q_idx, kv_idx), operands).modified(score)

    return Mods(_straight_line(mask_mod), _straight_line(score_mod))


def _straight_line(function: Callable[..., Array]) -> Callable[..., Tensor]:
    """Records a function as plain torch code. `symbolic_trace` would not serve, since under torch.compile it defers
    writing the code.
    """
    module = fx.GraphModule(torch.nn.Module(), fx.Tracer().trace(function))
    return functools.partial(type(module).forward, None)


@dataclass(frozen=True)
class _Pairs(Pairs):
    """One pair inside a mod, where the offset and the block layouts are operands."""

    layout: Any = None

    @property
    def position(self) -> Array:
        return self.query if isinstance(self.offset, int) else self.query + self.offset

    def lookup(self, mask: object, table: np.ndarray, row: Array, key: Array, block_size: int) -> Array:
        return self.layout(mask)[row, (key // block_size).clip(0, table.shape[1] - 1)]


class _Reader:
    """Evaluates a Form at the pair that a mod was given. Its indices count from the first of this shard."""

    def __init__(self, form: Form, indices: tuple[Array, ...], operands: Array) -> None:
        self.form, self.settings, self.operands = form, form.settings, operands
        self.local = [index.to(torch.int32) for index in indices]
        shard = form.settings.shard
        firsts = (0, 0, 0, 0) if shard is None else (shard.first_row, shard.first_head, shard.first_query, 0)
        self.whole = [index + first if first else index for index, first in zip(self.local, firsts, strict=True)]
        if form.settings.key_shard is not None:
            self.whole[2:] = self.local[2] + self._single("first_query"), self.local[3] + self._single("first_key")

    def visible(self) -> Array:
        b, _, query, key = self.local
        allowed = query >= 0 if self.settings.mask is None else self.settings.mask.allows(self._pairs(self._captured))
        if not self.form.has_ids:
            return allowed
        own = self.operands["q_ids"][b, query]
        return allowed & (own == self.operands["k_ids"][b, key]) & (own >= 0)

    def modified(self, score: Array) -> Array:
        if self.settings.softcap is not None:
            score = torch.tanh(score * (1 / self.settings.softcap)) * self.settings.softcap
        if self.settings.score_mod is None:
            return score if self.form.stage == "only" else self._in_range(score)
        visible = self.visible() if self.settings.trained() else None

        def captured(place: int) -> Array:
            """A hidden pair must send no gradient, even where the formula's slope is not finite."""
            x = self._captured(place)
            return torch.where(visible, x, 0.0) if visible is not None and self.settings.captured[place].trained else x

        pairs = self._pairs(captured, score)
        # FlexAttention needs the result to depend on the score, even if the formula ignores it.
        return self._in_range(self.settings.score_mod(pairs.library, pairs.read) + score * 0)

    def _in_range(self, score: Array) -> Array:
        if self.form.stage == "second":
            b, h, query, _ = self.local
            return shifted(score, *(self.operands[name][b, h, query] for name in ("amount", "factor")))
        return halved(score) if self.form.stage == "first" else squeezed(score)

    def _captured(self, place: int) -> Array:
        (b, h), (query, key) = self.local[:2], self.whole[2:]
        if self.settings.captured[place].along == "diagonal":
            key = query - key + self._single("last_key")
        index = tuple((b, h, query, key)[axis] for axis in self.form.axes[place])
        return self.operands[f"captured_{place}"][index] if index else self._single(f"captured_{place}")

    def _single(self, name: str) -> Array:
        """Reads a tensor of shape [1]. Inductor may take a 0-d tensor for a number, and then fail to load it."""
        return self.operands[name][self.local[1] - self.local[1]]

    def _pairs(self, captured: Callable[[int], Array], score: Array = None) -> Pairs:
        library = Library(
            torch,
            cast=lambda x, kind: x.to(_DTYPES[kind]),
            constant=lambda value, kind: self.local[2].new_full((), value, dtype=_DTYPES[kind]),
            special={"detach": torch.detach},
        )
        layouts = layouts_in(self.settings.mask)
        b, h, query, key = self.whole
        offset = self._single("offset") if self.form.has_offset else 0

        def layout(mask: Any) -> Array:
            return self.operands[f"layout_{layouts.index(mask)}"]

        def selected(chosen: Chosen) -> Array:
            where = self.local[0], self.local[1] // self.form.heads_per_choice, self.local[2]
            return selection.is_set(self.operands[f"selected_{chosen.first_column}"], where, key, chosen)

        return _Pairs(b, h, query, key, offset, np.asarray, library, captured, score, selected, layout)


def squeezed(score: Array) -> Array:
    """For a single run: moves the largest floats a little towards 0, and keeps their order."""
    inner = torch.minimum(torch.maximum(score, score.new_full((), -_SAFE)), score.new_full((), _SAFE))
    return inner + (score - inner) * 0.25


def halved(score: Array) -> Array:
    """For the first run. Twice its lse is close to the row's greatest score."""
    return score * 0.5


def shifted(score: Array, amount: Array, factor: Array) -> Array:
    """For the second run. The factor changes the value but not the slope."""
    rest = score - amount
    return torch.where(rest == -math.inf, rest, (rest * factor).detach() + (rest - rest.detach()))


class Shift(NamedTuple):
    """What the second run applies to each row's scores. Both are [B, H, Sq].

    The amount may miss the greatest score by a few roundings, which beyond 2**30 is a large number again. But there
    any two distinct floats are so far apart that the smaller gets no weight, so the factor can draw them closer.
    """

    amount: Tensor
    factor: Tensor

    @classmethod
    def from_first_run(cls, lse: Tensor) -> Shift:
        limits = torch.finfo(torch.float32)
        amount = (2 * lse).clamp(limits.min, limits.max).masked_fill(lse == -math.inf, 0).contiguous()
        power = (amount.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent's bits alone
        return cls(amount, (2**24 * _STEP / power).clamp(max=1))

    def undo(self, second: Result) -> Result:
        if second.lse is None:
            return second
        # Where the factor is below 1, lse is a whole number of steps plus the log of the number of tied scores.
        steps = ((second.lse.detach() + _STEP / 4) / _STEP).floor() * _STEP
        steps = torch.where((self.factor < 1) & (second.lse > -math.inf), steps, 0.0)
        offset = self.amount + steps / self.factor
        if second.max_logit is None:
            return Result(second.out, second.lse - steps, None, offset)
        max_logit = offset + (second.max_logit - steps)
        return Result(second.out, second.lse - steps, max_logit, offset)
