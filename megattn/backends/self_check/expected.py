"""Computes on the host, with plain attention in float64, what a kernel must return in a trial.

Only sampled queries get a cotangent. Their scores alone then give every gradient exactly, at a cost that is linear in
the length. Beside each value stands its noise: the root of the sum of the squares of the terms that add up to it. The
error of a correct kernel is a small multiple of that noise, however small the value itself is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.backends.reference.dense import scores_of
from megattn.backends.self_check.data import FILLINGS, Inputs
from megattn.core.coverage import covered
from megattn.core.dropout import keeps
from megattn.formulas.tensors import torch_library
from megattn.masks import Pairs
from megattn.masks.selection import Chosen

_PER_ROW, _PER_HEAD = 512, 16  # the fewest queries that are sampled
_AT_ONCE = 64  # queries whose scores are held
_HOST = torch.device("cpu")


class Term(NamedTuple):
    """The values of one result at `where`, which indexes its leading axes, and the square of each token's noise."""

    where: tuple[Any, ...]
    values: Tensor
    variance: Tensor


class _Scored(NamedTuple):
    """Some queries of one head against all keys. A query whose scores cannot be trusted sees no key."""

    scores: Tensor
    trusted: Tensor
    slopes: list[Tensor]  # of the scores: by the products, and then by each trained input
    indices: list[Tensor]  # of each pair's value in each flattened captured input
    pairs: Pairs


class Expected:
    """The cotangents of a trial, and the terms of its results by name.

    Attributes:
        unit: The error that is allowed for each unit of noise. It is about ten times the root mean square of the
            rounding errors of bfloat16, or else of float16 and TF32.
        compared: The number of sampled queries that see a key.
        has_nan: Whether a mod makes something infinite of the made-up values, which may then spread anywhere.
        is_undefined: Whether a mod divides by 0 or shifts too far, so that devices may differ in any result.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, q, v = inputs, inputs.call.q, inputs.call.v
        self.unit = 2.0**-6 if q.dtype == torch.bfloat16 else 2.0**-8
        self.d_out, self.d_lse = q.new_zeros(*q.shape[:3], v.shape[3]), torch.zeros(q.shape[:3], dtype=torch.float32)
        self.compared, self.has_nan, self.is_undefined = 0, False, False
        self.terms: dict[str, list[Term]] = {name: [] for name in ("out", "lse", "max_logit", "dq", "dk", "dv")}
        self._sums: dict[tuple[str, tuple[Any, ...]], Term] = {}
        samples = list(self._samples())
        if inputs.call.operands.captured:
            inputs.fill_captured(max(range(FILLINGS), key=lambda filling: self._merit(filling, samples[0])))
        for sample in samples:
            self._add(*sample)

    def _samples(self) -> Iterator[tuple[int, int, Tensor]]:
        """Yields a row, a head and some queries. A row's heads take turns, at even distances along the queries."""
        inputs, (rows, heads, *_) = self._inputs, self._inputs.call.q.shape
        real = (inputs.queries < inputs.q_len).nonzero()[:, 0]
        count = min(max(_PER_ROW // heads, _PER_HEAD), len(real))
        for row in sorted({0, 1 % rows, rows - 1}):
            offsets = inputs.integers(len(real), count * heads)
            picks = (torch.arange(count * heads) * len(real) + offsets) // (count * heads)
            for head in range(heads):
                own = torch.cat([real[picks[head::heads]], real[:1], real[-1:]]).unique()
                pieces = math.ceil(len(own) / _AT_ONCE)
                yield from ((row, head, own[piece::pieces]) for piece in range(pieces))

    def _merit(self, filling: int, sample: tuple[int, int, Tensor]) -> tuple[bool, bool]:
        """Says whether a filling gives a sample sound scores, and whether a quarter of its queries then see a key."""
        self._inputs.fill_captured(filling)
        sees = (self._scored(*sample).scores > -math.inf).any(1)
        is_sound, self.has_nan, self.is_undefined = not (self.has_nan or self.is_undefined), False, False
        return is_sound, 4 * int(sees.sum()) >= len(sees)

    def _scored(self, row: int, head: int, queries: Tensor) -> _Scored:
        inputs, call, settings = self._inputs, self._inputs.call, self._inputs.call.settings
        operands, shard = call.operands, settings.placed(call.q.shape)
        query, key = inputs.queries[queries, None], inputs.keys.clamp(max=inputs.k_len - 1)

        def index(x: Tensor, along: str) -> Tensor:
            own = (row % x.shape[0] * x.shape[1] + head % x.shape[1]) * x.shape[2] * x.shape[3]
            if along == "diagonal":
                return own + query - key + inputs.k_len - 1
            return own + query % x.shape[2] * x.shape[3] + key % x.shape[3]

        def selected(chosen: Chosen) -> Tensor:
            starts = operands.selection[row, head * operands.selection.shape[1] // call.q.shape[1], queries]
            return covered(starts[:, chosen.columns], chosen.block_size, 0, len(key))

        def pairs_in(dtype: torch.dtype, values: list[Tensor]) -> Pairs:
            library = torch_library(_HOST, dtype)
            library = library._replace(special={**library.special, **self._guarded()})
            b, h = (torch.tensor([[n]], dtype=torch.int32) for n in (shard.first_row + row, shard.first_head + head))
            offset, read = inputs.k_len - inputs.q_len, values.__getitem__
            return Pairs(b, h, query.int(), key.int(), offset, torch.as_tensor, library, read, None, selected)

        indices = [index(x, kind.along) for x, kind in zip(operands.captured, settings.captured, strict=True)]
        values = [x.flatten()[at] for x, at in zip(operands.captured, indices, strict=True)]
        products = call.q[row, head, queries].double() @ self._of_head(call.k, row, head).T
        pairs, visible = pairs_in(torch.float32, values), (inputs.keys < inputs.k_len).expand(products.shape)
        if settings.mask is not None:
            visible = visible & settings.mask.allows(pairs)
        if operands.q_ids is not None:
            q_ids = operands.q_ids[row, queries, None]
            visible = visible & (q_ids == operands.k_ids[row]) & (q_ids >= 0)

        wide = [x.double() if x.is_floating_point() else x for x in values]
        leaves = [x.requires_grad_() for x in (products, *(wide[place] for place in settings.trained()))]
        scores = scores_of(products, settings, pairs_in(torch.float64, wide), visible)
        found = torch.autograd.grad(scores.sum(), leaves, materialize_grads=True)
        scores, slopes = scores.detach(), [torch.where(visible, x, 0) for x in found]
        finite = torch.stack([scores < math.inf, *(x.isfinite() for x in slopes)]).all(0).all(1)
        self.has_nan |= not finite.all()
        # The kernels compute scores in float32. Where that moves the weights, float64 says nothing about them.
        narrow = scores_of(products.detach().float(), settings, pairs, visible)
        moved = (narrow.softmax(1).nan_to_num() - scores.softmax(1).nan_to_num()).abs().sum(1)
        is_small = scores.amax(1).nan_to_num(neginf=0).abs() < 2**20 * self.unit
        trusted = finite & is_small & (moved < self.unit / 8)
        scores = torch.where(trusted[:, None], scores, -math.inf)
        return _Scored(scores, trusted, [torch.where(trusted[:, None], x, 0) for x in slopes], indices, pairs)

    def _guarded(self) -> dict[str, Callable[..., Tensor]]:
        """Returns the integer operations to which devices give different results for some values."""

        def guard(operation: Any, is_defined: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
            def apply(x: Tensor, y: Tensor | int) -> Tensor:
                if isinstance(y, int) or y.is_floating_point() or is_defined(y).all():
                    return operation(x, y)
                self.is_undefined = True
                return operation(x, torch.where(is_defined(y), y, 1))

            return apply

        divisions = {"floordiv": torch.floor_divide, "mod": torch.remainder}
        shifts = {"lshift": torch.bitwise_left_shift, "rshift": torch.bitwise_right_shift}
        return {name: guard(op, lambda y: y != 0) for name, op in divisions.items()} | {
            name: guard(op, lambda y: (y >= 0) & (y < 32)) for name, op in shifts.items()
        }

    def _of_head(self, x: Tensor, row: int, head: int) -> Tensor:
        return x[row, head * x.shape[1] // self._inputs.call.q.shape[1]].double()

    def _add(self, row: int, head: int, queries: Tensor) -> None:
        inputs, call, settings = self._inputs, self._inputs.call, self._inputs.call.settings
        scores, trusted, (slope, *by_captured), indices, pairs = self._scored(row, head, queries)
        q, k, v = call.q[row, head, queries].double(), *(self._of_head(x, row, head) for x in (call.k, call.v))
        weights = kept = scores.softmax(1).nan_to_num()
        if settings.dropout:
            kept = weights * keeps(pairs, call.operands.seed, settings.dropout) / (1 - settings.dropout)
        self.compared += int(weights.any(1).sum())

        def of_queries(name: str, values: Tensor, variance: Tensor) -> None:
            self.terms[name].append(Term((row, head, queries[trusted]), values[trusted], variance[trusted]))

        def of_keys(name: str, coefficients: Tensor, sizes: Tensor, x: Tensor) -> None:
            where = row, head * call.k.shape[1] // call.q.shape[1]
            total = self._sum(name, where, len(k), x.shape[1])
            total.values.add_(coefficients.T @ x)
            total.variance.add_(sizes.square().T @ x.square().sum(1))

        out = kept @ v
        of_queries("out", out, kept.square() @ v.square().sum(1))
        for name, statistic in (("lse", scores.logsumexp(1)), ("max_logit", scores.amax(1))):
            of_queries(name, statistic[:, None], torch.ones_like(statistic))
        if not inputs.part.trains:
            return

        self.d_out[row, head, queries] = inputs.numbers(out.shape, -3) * trusted[:, None]
        if settings.needs_lse:
            self.d_lse[row, head, queries] = inputs.numbers(trusted.shape, -1).float() * trusted
        d_out, d_lse = self.d_out[row, head, queries].double(), self.d_lse[row, head, queries, None].double()
        pulls, delta = kept * (d_out @ v.T), (out * d_out).sum(1, keepdim=True)
        d_scores = pulls - weights * (delta - d_lse)
        # The kernel finds delta from its own rounded output, and that one error reaches all of a query's keys.
        shared = torch.cat([pulls, out * d_out, delta, d_lse], 1).norm(dim=1, keepdim=True)
        sizes = (pulls.abs() + weights * shared) * (slope.abs() + abs(settings.scale) / 16)
        of_queries("dq", (d_scores * slope) @ k, sizes.square() @ k.square().sum(1))
        of_keys("dk", d_scores * slope, sizes, q)
        of_keys("dv", kept, kept, d_out)
        for place, by in zip(settings.trained(), by_captured, strict=True):
            total, at = self._sum(f"d_captured {place}", (), call.operands.captured[place].numel(), 1), indices[place]
            total.values.index_add_(0, at.flatten(), (d_scores * by).view(-1, 1).float())
            variance = (pulls.square() + weights * shared.square()) * by.square()
            total.variance.index_add_(0, at.flatten(), variance.flatten().float())

    def _sum(self, name: str, where: tuple[Any, ...], tokens: int, size: int) -> Term:
        if (name, where) not in self._sums:
            zeros = (torch.zeros(shape, dtype=torch.float32) for shape in ((tokens, size), tokens))
            self._sums[name, where] = Term(where, *zeros)
            self.terms.setdefault(name, []).append(self._sums[name, where])
        return self._sums[name, where]
