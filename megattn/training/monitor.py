"""Measures the health of the weights that a run is about to save."""

from __future__ import annotations

import math

from torch import Tensor

from megattn.models.gpt import GPT
from megattn.training.checkpoints.health import Diverged, Health
from megattn.training.data import Data
from megattn.training.runtimes.base import Runtime
from megattn.training.step import evaluate

_ROWS = 8  # The rows are the same on any mesh and with any batch size, so that the losses of a run are comparable.
_HUGE = 10  # a root mean square of the weights, far above that of any model that works


class Monitor:
    """A step's own loss is from before its update, so it cannot say whether that update ruined the weights."""

    def __init__(self, model: GPT, data: Data, runtime: Runtime, health: Health | None) -> None:
        self._model, self._rows, self._runtime, self._health = model, data.rows, runtime, health
        self._guessing = math.log(data.vocab_size)  # the loss of a model that gives all tokens the same chance
        self._first_loss: Tensor | None = None
        self._is_compiled = not runtime.compiles

    def note(self, step: int, loss: Tensor) -> None:
        if step == 1:
            self._first_loss = loss

    def untrained(self) -> Health:
        """Returns the health of the initial weights."""
        if self._health is not None:
            loss = self._health.untrained
        else:
            loss = self._guessing if self._first_loss is None else max(self._guessing, self._first_loss.item())
        return Health(loss, loss, loss)

    def measure(self, step: int) -> Health:
        loss = evaluate(self._model, self._rows, self._runtime, _ROWS)
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} after step {step}")
        before = self._health or self.untrained()
        self._health = Health(loss, min(before.least, loss), before.untrained, self._has_exploded(loss))
        self._is_compiled = True
        return self._health

    def measure_quickly(self, step: int, loss: Tensor) -> Health:
        """Like `measure`, but takes the step's own loss if XLA would first have to compile for minutes."""
        if self._is_compiled:
            return self.measure(step)
        value = loss.item()
        return (self._health or self.untrained())._replace(loss=value, exploded=self._has_exploded(value))

    def _has_exploded(self, loss: float) -> bool:
        """Huge weights overflow in RMSNorm, which then gives zeros. The loss is that of a guess, and looks harmless."""
        if loss < self._guessing - 0.5:
            return False
        weights = [weight.detach() for weight in self._model.parameters()]
        size = self._runtime.norm(weights).item() / math.sqrt(sum(weight.numel() for weight in weights))
        return size > _HUGE * max(1, self._runtime.config.model.init_std)
