"""Draws the queries of a trial that are compared, and computes their results on the host in float64."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.backends.reference.dense import scores_of
from megattn.backends.self_check.data import FILLINGS, TrialData
from megattn.core.call import covered
from megattn.core.dropout import keeps
from megattn.core.narrowing import KEY_BLOCK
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
        self.q = inputs.scored(0, row, head, queries).double()
        self.k, self.v = (
            x[self.keys].double() for x in (inputs.scored_keys(row, self.kv_head), call.v[row, self.kv_head])
        )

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


class Term(NamedTuple):
    """The values of one result at `where`, which indexes its leading axes, and the square of each token's noise."""

    where: tuple[Any, ...]
    values: Tensor
    variance: Tensor


class Expected:
    """The cotangents of a trial, and the terms of its results by name.

    Attributes:
        unit: The error that is allowed for each unit of noise. It is about ten times the root mean square of the
            rounding errors of bfloat16, or else of TF32.
        compared: The number of sampled queries that see a key.
        has_nan, is_undefined: Whether any `Sample` says so.
    """

    def __init__(self, inputs: TrialData) -> None:
        self._inputs, q, v = inputs, inputs.call.q, inputs.call.v
        self.unit = 2.0**-6 if q.dtype == torch.bfloat16 else 2.0**-8
        self.d_out, self.d_lse = q.new_zeros(*q.shape[:3], v.shape[3]), torch.zeros(q.shape[:3], dtype=torch.float32)
        self.compared, self.has_nan, self.is_undefined = 0, False, False
        self.terms: dict[str, list[Term]] = defaultdict(list)
        self._sums: dict[tuple[str, tuple[Any, ...]], Term] = {}
        drawn = list(draw(inputs))
        if inputs.call.operands.captured:
            some = drawn[:: len(drawn) // 4 + 1]
            inputs.fill_captured(max(range(FILLINGS), key=lambda filling: self._merit(filling, some)))
        for each in drawn:
            self._add(Sample(inputs, *each, self.unit))
        if inputs.part.trains and inputs.part.settings.rotary is not None:
            for side, name in enumerate(("dq", "dk")):
                self.terms[name] = [self._before_rotation(side, term) for term in self.terms[name]]

    def _merit(self, filling: int, drawn: list[tuple[int, int, Tensor]]) -> tuple[bool, ...]:
        """Says if a filling gives these queries sound scores, if a quarter then see a key, and if one skips a block."""
        self._inputs.fill_captured(filling)
        samples = [Sample(self._inputs, *each, self.unit) for each in drawn]
        sees = torch.cat([(sample.scores > -math.inf).any(1) for sample in samples])
        skips = any(((x.keys[row > -math.inf] // KEY_BLOCK).diff() > 1).any() for x in samples for row in x.scores)
        return not any(x.has_nan or x.is_undefined for x in samples), 4 * int(sees.sum()) >= len(sees), skips

    def _add(self, sample: Sample) -> None:
        call, settings = self._inputs.call, self._inputs.call.settings
        weights = kept = sample.scores.softmax(1).nan_to_num()
        if settings.dropout:
            kept = weights * keeps(sample.pairs(), call.operands.seed, settings.dropout) / (1 - settings.dropout)
        self.compared += int(weights.any(1).sum())
        self.has_nan |= sample.has_nan
        self.is_undefined |= sample.is_undefined

        out = kept @ sample.v
        self._of_queries("out", sample, out, kept.square() @ sample.v.square().sum(1))
        if settings.needs_lse:
            for name, statistic in (("lse", sample.scores.logsumexp(1)), ("max_logit", sample.scores.amax(1))):
                self._of_queries(name, sample, statistic[:, None], torch.ones_like(statistic))
        if self._inputs.part.trains:
            self._add_gradients(sample, weights, kept, out)

    def _add_gradients(self, sample: Sample, weights: Tensor, kept: Tensor, out: Tensor) -> None:
        inputs, settings, own = self._inputs, self._inputs.call.settings, (sample.row, sample.head, sample.queries)
        self.d_out[own] = inputs.numbers(out.shape, -3) * sample.trusted[:, None]
        if settings.needs_lse:
            self.d_lse[own] = inputs.numbers(sample.trusted.shape, -1).float() * sample.trusted
        d_out, d_lse = self.d_out[own].double(), self.d_lse[own].double()[:, None]
        slope, *by_captured = sample.slopes

        pulls, delta = kept * (d_out @ sample.v.T), (out * d_out).sum(1, keepdim=True)
        d_scores = pulls - weights * (delta - d_lse)
        # The kernel finds delta from its own rounded output, and that one error reaches all of a query's keys.
        shared = torch.cat([pulls.norm(dim=1, keepdim=True), out * d_out, delta, d_lse], 1).norm(dim=1, keepdim=True)
        variance = ((pulls.abs() + weights * shared) * (slope.abs() + abs(settings.scale) / 16)).square()
        d_products = d_scores * slope
        self._of_queries("dq", sample, d_products @ sample.k, variance @ sample.k.square().sum(1))
        for name, factors, squares, x in (("dk", d_products, variance, sample.q), ("dv", kept, kept.square(), d_out)):
            where, noise = (sample.row, sample.kv_head), squares.T @ x.square().sum(1)
            self._add_to(name, where, len(inputs.keys), sample.keys, factors.T @ x, noise)
        for place, by in zip(settings.trained(), by_captured, strict=True):
            count, at = inputs.call.operands.captured[place].numel(), sample.indices(place).flatten()
            noise = (pulls.square() + weights * shared.square()) * by.square()
            self._add_to(f"d_captured {place}", (), count, at, (d_scores * by).view(-1, 1), noise.flatten())

    def _before_rotation(self, side: int, term: Term) -> Term:
        """Takes a gradient back through RoPE and the norm, and adds its part to that of the gains."""
        operands, rotary = self._inputs.call.operands, self._inputs.part.settings.rotary
        own = (operands.q, operands.k)[side][term.where]
        leaves = [x.float().detach().requires_grad_() for x in (own, operands.gains) if x is not None]
        rotated = self._inputs.rotated(side, leaves[0], term.where, None if operands.gains is None else leaves[1])
        found = torch.autograd.grad(rotated, leaves, term.values.float())
        if rotary is None or rotary.epsilon is None:
            return term._replace(values=found[0])
        squares, size = leaves[0].detach().square(), rotated.shape[1]
        stretch = term.variance.float() / (squares.mean(1) + rotary.epsilon)
        channels = torch.arange(side * size, (side + 1) * size)
        self._add_to("d_gains", (), 2 * size, channels, found[1][side, :, None], stretch @ squares / size)
        return Term(term.where, found[0], stretch * operands.gains[side].square().max())

    def _of_queries(self, name: str, sample: Sample, values: Tensor, variance: Tensor) -> None:
        where = sample.row, sample.head, sample.queries[sample.trusted]
        self.terms[name].append(Term(where, values[sample.trusted], variance[sample.trusted]))

    def _add_to(
        self, name: str, where: tuple[Any, ...], tokens: int, at: Tensor, values: Tensor, variance: Tensor
    ) -> None:
        if (name, where) not in self._sums:
            zeros = (torch.zeros(shape, dtype=torch.float32) for shape in ((tokens, values.shape[1]), tokens))
            self._sums[name, where] = Term(where, *zeros)
            self.terms[name].append(self._sums[name, where])
        self._sums[name, where].values.index_add_(0, at, values.float())
        self._sums[name, where].variance.index_add_(0, at, variance.float())
