"""Draws the queries of a trial that are compared, and scores them on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megattn.backends.reference.dense import scores_of
from megattn.backends.self_check.data import TrialData
from megattn.core.coverage import covered
from megattn.formulas.tensors import torch_library
from megattn.masks import Pairs
from megattn.masks.selection import Chosen

_PER_ROW, _PER_HEAD = 512, 16  # the fewest queries that are sampled
_MOST_ROWS = 128
_AT_ONCE = 32  # queries whose scores are held
# Devices give different results for these integer operations unless the second argument passes its test.
_TESTS: dict[str, tuple[Any, Callable[[Tensor], Tensor]]] = {
    "floordiv": (torch.floor_divide, lambda y: y != 0),
    "mod": (torch.remainder, lambda y: y != 0),
    "lshift": (torch.bitwise_left_shift, lambda y: (y >= 0) & (y < 32)),
    "rshift": (torch.bitwise_right_shift, lambda y: (y >= 0) & (y < 32)),
}


def draw(inputs: TrialData) -> Iterator[tuple[int, int, Tensor]]:
    """Yields a row, a head and some queries.

    In three rows all heads take turns, at even distances along the queries. Each other row has a few queries of one.
    """
    (rows, heads, *_), real = inputs.call.q.shape, (inputs.queries < inputs.q_len).nonzero()[:, 0]
    thorough = {0, 1 % rows, rows - 1}
    for row in sorted({*thorough, *range(0, rows, math.ceil(rows / _MOST_ROWS))}):
        turns = range(heads) if row in thorough else [row % heads]
        each = max(_PER_ROW // heads, _PER_HEAD) if row in thorough else _PER_HEAD
        count = len(turns) * min(each, len(real))
        picks = real[(torch.arange(count) * len(real) + inputs.integers(len(real), count)) // count]
        for turn, head in enumerate(turns):
            own = torch.cat([picks[turn :: len(turns)], real[:1], real[-1:]]).unique()
            yield from ((row, head, queries) for queries in own.split(_AT_ONCE))


class Sample:
    """Some queries of one head, against the keys that any of them sees.

    Attributes:
        scores: In float64, with -inf for a hidden pair and for every pair of a query that is not `trusted`.
        slopes: Of the scores, by the products of q and k and then by each trained input.
        trusted: Whether float32, in which the kernels compute scores, gives a query the same weights to within `unit`.
        has_nan: Whether a mod makes something infinite of the made-up values, which may then spread anywhere.
        is_undefined: Whether a mod divides by 0 or shifts too far, so that devices may differ in any result.
    """

    def __init__(self, inputs: TrialData, row: int, head: int, queries: Tensor, unit: float) -> None:
        call, settings = inputs.call, inputs.call.settings
        self._inputs, self.row, self.head, self.queries = inputs, row, head, queries
        self.kv_head, self.is_undefined = head * call.k.shape[1] // call.q.shape[1], False
        self.keys = (inputs.keys < inputs.k_len).nonzero()[:, 0]
        visible = self._visible()
        seen = visible.any(0).index_fill(0, torch.tensor(0), True)  # A softmax needs one key, even a hidden one.
        self.keys, visible = self.keys[seen], visible[:, seen]
        self.q = call.q[row, head, queries].double()
        self.k, self.v = (x[row, self.kv_head, self.keys].double() for x in (call.k, call.v))

        products, values = self.q @ self.k.T, [self._values(place) for place in range(len(settings.captured))]
        wide = [x.double() if x.is_floating_point() else x for x in values]
        leaves = [x.requires_grad_() for x in (products, *(wide[place] for place in settings.trained()))]
        scores = scores_of(products, settings, self.pairs(torch.float64, wide.__getitem__), visible)
        slopes = torch.autograd.grad(scores, leaves, torch.ones_like(scores), materialize_grads=True)
        scores = scores.detach()
        self.trusted = scores.amax(1).nan_to_num(math.inf, neginf=0).abs() < 2**20 * unit
        self.has_nan = False
        if settings.score_mod is not None:
            finite = torch.stack([scores < math.inf, *(x.isfinite() | ~visible for x in slopes)]).all(0).all(1)
            narrow = scores_of(products.detach().float(), settings, self.pairs(), visible)
            moved = (narrow.softmax(1).nan_to_num() - scores.softmax(1).nan_to_num()).abs().sum(1)
            self.has_nan, self.trusted = not finite.all(), self.trusted & finite & (moved < unit / 8)
        visible = visible & self.trusted[:, None]
        self.scores, self.slopes = scores.where(visible, -math.inf), [x.where(visible, 0) for x in slopes]

    def pairs(self, dtype: torch.dtype = torch.float32, captured: Callable[[int], Tensor] | None = None) -> Pairs:
        inputs, shard = self._inputs, self._inputs.call.settings.placed(self._inputs.call.q.shape)
        library = torch_library(torch.device("cpu"), dtype)
        library = library._replace(special={**library.special, **{name: self._guarded(name) for name in _TESTS}})
        b, h = (torch.tensor([[n]]).int() for n in (shard.first_row + self.row, shard.first_head + self.head))
        query, key, offset = inputs.queries[self.queries, None], inputs.keys[self.keys], inputs.k_len - inputs.q_len
        read = captured or self._values
        return Pairs(b, h, query.int(), key.int(), offset, torch.as_tensor, library, read, None, self._selected)

    def indices(self, place: int) -> Tensor:
        """Returns where each pair's value lies in a flattened captured input."""
        inputs, (rows, heads, height, width) = self._inputs, self._inputs.call.operands.captured[place].shape
        query, key = inputs.queries[self.queries, None], inputs.keys[self.keys]
        first = (self.row % rows * heads + self.head % heads) * height * width
        if inputs.call.settings.captured[place].along == "diagonal":
            return first + query - key + inputs.k_len - 1
        return first + query % height * width + key % width

    def _values(self, place: int) -> Tensor:
        return self._inputs.call.operands.captured[place].flatten()[self.indices(place)]

    def _selected(self, chosen: Chosen) -> Tensor:
        call = self._inputs.call
        of_row = call.operands.selection[self.row]
        starts = of_row[self.head * len(of_row) // call.q.shape[1], self.queries, chosen.columns]
        return covered(starts, chosen.block_size, 0, len(self.keys))

    def _visible(self) -> Tensor:
        mask, operands = self._inputs.call.settings.mask, self._inputs.call.operands
        visible = torch.ones(len(self.queries), len(self.keys), dtype=torch.bool)
        if mask is not None:
            visible &= mask.allows(self.pairs())
        if operands.q_ids is not None:
            q_ids = operands.q_ids[self.row, self.queries, None]
            visible &= (q_ids == operands.k_ids[self.row, self.keys]) & (q_ids >= 0)
        return visible

    def _guarded(self, name: str) -> Callable[..., Any]:
        operation, test = _TESTS[name]

        def apply(x: Tensor, y: Tensor | int) -> Any:
            if isinstance(y, int) or y.is_floating_point() or test(y).all():
                return operation(x, y)
            self.is_undefined = True
            return operation(x, y.where(test(y), 1))

        return apply
