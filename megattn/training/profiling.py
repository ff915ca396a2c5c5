"""Records a profiler's trace of the steps that `train.profile_steps` names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from megattn.training.runtimes.base import Runtime
from megattn.training.writing import writing


class Profile(contextlib.ExitStack):
    """Each process writes its own trace. A run that ends early keeps the trace of the steps that it made."""

    def __init__(self, runtime: Runtime, done: int, say: Callable[[str], None]) -> None:
        super().__init__()
        self._runtime, self._say = runtime, say
        first, last = runtime.config.train.profile_steps or (0, 0)
        self._first, self._last = max(first, done + 1), last
        if 0 < last <= done:
            say(f"No trace is recorded, because train.profile_steps ends at step {last}, which is already done")

    def before(self, step: int) -> None:
        if step == self._first <= self._last:
            folder = Path(self._runtime.config.output_dir, "profile", f"from-step-{step}").expanduser()
            with writing(folder, "output_dir"):
                folder.mkdir(parents=True, exist_ok=True)
            self.callback(self._say, f"The profiler's trace is in {folder}")
            self.enter_context(self._runtime.tracing(folder))

    def after(self, step: int, loss: Tensor) -> None:
        if step == self._last:
            loss.item()  # The device runs behind the host.
            self.close()
