"""Where a run's tensors live. This file holds torch's own devices, and `xla_runtime` an SPMD mesh."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from megattn.training.model import GPT
from megattn.training.schema import RunConfig

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class Runtime:
    """One device that runs operations as they are called."""

    sharding: Sharding | None = None
    compiles = False  # whether a Python number that changes between steps would cost a compilation

    def __init__(self, device: torch.device, config: RunConfig) -> None:
        self.device, self._precision = device, config.train.precision

    def __str__(self) -> str:
        return self.device.type

    def place_model(self, model: GPT) -> GPT:
        return model.to(self.device)

    def place_rows(self, rows: np.ndarray) -> Tensor:
        """A host array [B, S], split by rows if there is a mesh."""
        return torch.from_numpy(rows).to(self.device)

    def scalar(self, value: float) -> Tensor | float:
        """A number that changes from step to step."""
        return value

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._precision == "bfloat16")

    def launch(self) -> None:
        """Starts the work that was recorded since the last call, without waiting for it."""
