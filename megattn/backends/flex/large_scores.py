"""Keeps a score_mod's results within the range where FlexAttention is exact.

FlexAttention multiplies scores by log2(e), which overflows for the lowest floats. Its backward pass also rebuilds the
weights from one float32 lse, in which a bias of -1e9 leaves no room for the log of the softmax's sum. So a call that
needs lse or gradients runs twice. The first run only locates each row's greatest score, and the second subtracts it.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megattn.core.operands import Result
from megattn.formulas.graph import Array

Stage = Literal["only", "first", "second"]
_SAFE = 2.0**126
_STEP = 32.0  # After `Shift.factor`, distinct scores lie at least this far apart. It exceeds the log of any length.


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
