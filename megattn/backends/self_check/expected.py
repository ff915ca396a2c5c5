"""Computes on the host, with plain attention in float64, what a kernel must return in a trial.

Only sampled queries get a cotangent. Their scores alone then give every gradient exactly, at a cost that is linear in
the length. Beside each value stands its noise: the root of the sum of the squares of the terms that add up to it. The
error of a correct kernel is a small multiple of that noise, however small the value itself is.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.backends.self_check.data import FILLINGS, TrialData
from megattn.backends.self_check.sampled import Sample, draw
from megattn.core.dropout import keeps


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

    def _merit(self, filling: int, drawn: list[tuple[int, int, Tensor]]) -> tuple[bool, bool]:
        """Says whether a filling gives these queries sound scores, and whether a quarter of them then see a key."""
        self._inputs.fill_captured(filling)
        samples = [Sample(self._inputs, *each, self.unit) for each in drawn]
        sees = torch.cat([(sample.scores > -math.inf).any(1) for sample in samples])
        return not any(x.has_nan or x.is_undefined for x in samples), 4 * int(sees.sum()) >= len(sees)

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
