"""Tells a good checkpoint from one that a diverging run saved. A loss can be huge long before it is NaN."""

from __future__ import annotations

from typing import NamedTuple

from megattn.common.errors import InputError

_SETBACK = 0.5  # in nats per token, above the run's least loss
_RUIN = 1.0  # in nats per token, above the untrained model's loss


class Diverged(InputError):
    """A loss, a gradient norm or a weight is not finite."""


class Health(NamedTuple):
    """The loss of a checkpoint's own weights on a fixed set of rows, and the losses to compare it with."""

    loss: float
    least: float  # the least such loss in the run so far
    untrained: float
    exploded: bool = False  # whether the weights are huge, and predict no better than a guess

    @property
    def is_good(self) -> bool:
        """A wrong "no" costs only the space of one more checkpoint, so this test is strict."""
        return self.loss <= self.least + _SETBACK and not self.exploded

    @property
    def is_ruined(self) -> bool:
        """Says whether the weights are clearly worse than untrained ones, so that nothing is lost with them."""
        return self.loss > self.untrained + _RUIN or self.exploded
