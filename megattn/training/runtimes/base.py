"""Where a run's tensors live. This is one of torch's own devices; the subclasses are meshes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.utils.checkpoint import checkpoint

from megattn.models.gpt import GPT, Block
from megattn.training.data.rows import NO_TARGET
from megattn.training.runtimes.hosts import Hosts
from megattn.training.schema import RunConfig

if TYPE_CHECKING:
    from megattn.parallel import Sharding


class Runtime:
    """One device that runs operations as they are called."""

    sharding: Sharding | None = None
    compiles = False  # whether a Python number that changes between steps would cost a compilation
    row_shards = 1

    def __init__(self, device: torch.device, config: RunConfig) -> None:
        self.device, self.config, self.hosts = device, config, Hosts()

    def __str__(self) -> str:
        return self.device.type

    def build_model(self, vocab_size: int) -> GPT:
        """The host holds one weight at a time. Each is drawn on the CPU, so every mesh starts from the same model."""
        with torch.device("meta"):
            model = GPT(self.config.model, vocab_size, self.sharding, self.config.mesh.sequence_parallel)
        if self.config.model.recompute:
            model.run_block = self.recomputed
        self.place_weights(model)
        return model

    def place_weights(self, model: GPT) -> None:
        model.to_empty(device=self.device)
        for name, values in model.initial_weights(self.config.seed):
            model.get_parameter(name).detach().copy_(values)

    def recomputed(self, block: Block, *inputs: Tensor) -> Tensor:
        """Runs the block, and keeps only its inputs for the backward pass."""
        return checkpoint(block, *inputs, use_reentrant=False)

    def zeros_like(self, parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter)

    def held_rows(self, count: int) -> np.ndarray:
        """Which of a batch's rows lie on this process's devices. It need read no others."""
        return np.ones(count, bool)

    def place_rows(self, rows: np.ndarray) -> Tensor:
        """A host array [B, S], of which only the held rows count, with its tokens in `token_order`."""
        return torch.from_numpy(self._reordered(rows)).to(self.device)

    def token_order(self, length: int) -> np.ndarray:
        """The order that gives the context shards equal work. The whole model runs in it."""
        return np.arange(length) if self.sharding is None else self.sharding.token_order(length)

    def _reordered(self, rows: np.ndarray) -> np.ndarray:
        return rows.take(self.token_order(rows.shape[1]), axis=1)

    def scalar(self, value: float) -> Tensor | float:
        """A number that changes from step to step."""
        return value

    def counter(self, value: int) -> Tensor:
        """A step count for AdamW."""
        return torch.tensor(float(value))

    def seed_step(self, step: int, stream: int = 0) -> int:
        """Makes a step's random numbers depend on the seed and the step alone, so that a resumed run repeats them."""
        seed = int(np.random.SeedSequence([self.config.seed, step, stream]).generate_state(1)[0])
        torch.manual_seed(seed)
        return seed

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.train.precision == "bfloat16")

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """This process's part of the loss."""
        flat = logits.flatten(0, 1).float()
        return F.cross_entropy(flat, targets.flatten().long(), ignore_index=NO_TARGET, reduction="sum")

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def total(self, part: Tensor) -> Tensor:
        """The sum of the processes' parts of a loss."""
        return part

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def launch(self) -> None:
        """Starts the work that was recorded since the last call, without waiting for it."""

    def save_planner(self) -> dcp.SavePlanner:
        return dcp.DefaultSavePlanner()

    def load_planner(self) -> dcp.LoadPlanner:
        return dcp.DefaultLoadPlanner()
