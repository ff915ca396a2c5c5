"""Defines the runtime, which decides where a run's tensors live and hides the differences between devices."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed import checkpoint as dcp
from torch.utils.checkpoint import checkpoint

from megattn.checkpoint import open_pretrained
from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.core import torch_compat
from megattn.data.rows import NO_TARGET
from megattn.integrations.models import empty_model
from megattn.models.base import Model, put_weight
from megattn.models.config import ModelConfig
from megattn.models.gpt import GPT, Block, BlockResult
from megattn.models.weights import StoredWeights
from megattn.parallel.hosts import Hosts
from megattn.training.recompute import Policy

if TYPE_CHECKING:
    from megattn.checkpoint.pretrained import Pretrained
    from megattn.parallel import Sharding

WeightsFor = Callable[[Model], StoredWeights | None]  # None draws the weights
Shared = Mapping[str, nn.Parameter]
_NONE: Shared = {}
COMPILERS = {"tpu": "tpu"}
_MOST_GRAPHS = 256  # one for each kind of block, in training and in validation


class Runtime:
    """Runs training on a single torch device, eagerly. The subclasses spread the run over a mesh."""

    sharding: Sharding | None = None
    compiles = False  # whether a Python number that changes between steps would cost a compilation
    row_shards = 1

    def __init__(self, device: torch.device, config: RunConfig) -> None:
        self.device, self.config, self.hosts = device, config, Hosts()

    def __str__(self) -> str:
        return self.device.type

    @functools.cached_property
    def pretrained(self) -> Pretrained | None:
        """What `model.init_from` names. All hosts get the same checkpoint, even of a run that is still saving."""
        if (name := self.config.model.init_from) is None:
            return None
        return self.open(name, self.config.model.transformers is not None, self.config.model.model_class)

    def open(self, name: str, by_class: bool = False, reference: str | None = None) -> Pretrained:
        if self.hosts.count > 1:
            name = self.hosts.from_first(lambda: open_pretrained(name).name)
        return open_pretrained(name, by_class, reference)

    def check_model(self, settings: ModelConfig) -> None:
        """Raises if a model with these settings cannot take part in this run."""
        if settings.transformers is not None:
            from megattn.training.classes import check_run

            check_run(settings, self.config, self.device.type, 1 if self.compiles else self.hosts.count)

    def build_model(self, vocab_size: int, *, from_pretrained: bool = True) -> Model:
        """Builds the model, and places its initial weights on the devices.

        The host holds only one weight at a time. Each is read from `model.init_from`, or else drawn on the CPU, so that
        every mesh starts from the same model. A caller that will overwrite the weights turns `from_pretrained` off.
        """
        model = self.build(self.config.model, vocab_size, self.pretrained_weights if from_pretrained else None)
        model.freeze(self.config.train.freeze)
        for layer in model.attention_layers() if self.config.train.needs_max_logits else ():
            layer.keeps_max_logit = True
        return model

    def pretrained_weights(self, model: Model) -> StoredWeights | None:
        return None if self.pretrained is None else self.pretrained.weights_for(model, self.config.seed)

    def build(
        self, settings: ModelConfig, vocab_size: int, weights_for: WeightsFor | None, shared: Shared = _NONE
    ) -> Model:
        """`shared` has weights of another model, which this one takes in place of its own."""
        self.check_model(settings)
        model = empty_model(settings, vocab_size, self.sharding, self.config.mesh.sequence_parallel)
        if self.config.train.bfloat16_residual:
            model.residual_dtype = torch.bfloat16
        if isinstance(model, GPT):
            self._choose_run_block(model)
        elif settings.recompute:
            for number, block in enumerate(blocks := model.decoder_blocks()):
                block.forward = functools.partial(self.recomputed_layer, blocks, number, block.forward)
        buffers = [(x, name, y) for x in model.modules() for name, y in x.named_buffers(recurse=False)]
        self.place_weights(model, None if weights_for is None else weights_for(model), shared)
        for module, name, buffer in buffers:
            setattr(module, name, buffer.to(self.device))
        return model

    def _choose_run_block(self, model: GPT) -> None:
        settings = model.config
        if settings.recompute:
            model.run_block = self.recomputed
        if self.config.train.compile and not self.compiles:
            if name := next((x for x in Policy.of(settings).keeps if x != "attention"), None):
                raise InputError(f"model.keep_{name} cannot reach into a block under train.compile: set one to false")
            model.run_block = _compiling(model.run_block, self.device, settings.recompute)

    def place_weights(self, model: Model, stored: StoredWeights | None, shared: Shared) -> None:
        model.to_empty(device=self.device)
        for name, weight in shared.items():
            put_weight(model, name, weight)
        weights = {name: weight for name, weight in model.named_parameters() if name not in shared}
        if stored is None:
            for name, values in model.initial_weights(self.config.seed):
                if name in weights:
                    self.set_weight(weights[name].detach(), values)
        else:
            for name, weight in weights.items():
                self.load_weight(stored, name, weight.detach())

    def set_weight(self, weight: Tensor, values: Tensor) -> None:
        weight.copy_(values)

    def load_weight(self, stored: StoredWeights, name: str, weight: Tensor) -> None:
        stored.fill(name, weight)

    def recomputed(self, block: Block, *inputs: Tensor) -> BlockResult:
        """Runs the block with activation checkpointing, which keeps its inputs and what the policy names."""
        contexts = functools.partial(Policy.of(self.config.model).contexts, block)
        return checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts)

    def recomputed_layer(
        self, blocks: list[Any], number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Like `recomputed`, for a block of transformers. It may hand tensors on through a mapping that it changes."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        def copied(x: Any) -> Any:
            return copy.copy(x) if isinstance(x, MutableMapping | list) else x

        first, then = [(args, kwargs)], (tuple(map(copied, args)), {key: copied(x) for key, x in kwargs.items()})

        def run(*_: Tensor) -> Any:
            own, named = first.pop() if first else then
            return forward(*own, **named)

        contexts = functools.partial(Policy.of(self.config.model).contexts, blocks[number])
        tensors = [x for x in (*args, *kwargs.values()) if type(x) is Tensor]  # It refuses a change to these.
        return checkpoint(run, *tensors, use_reentrant=False, context_fn=contexts)

    def zeros_like(self, parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter)

    def held_rows(self, count: int) -> np.ndarray:
        """Returns a boolean mask of the batch rows on this process's devices. The process need not read the others."""
        return np.ones(count, bool)

    def place_rows(self, rows: np.ndarray) -> Tensor:
        """Moves a host array [B, S] to the devices, with its tokens permuted into `token_order`.

        Only the rows that `held_rows` marks need to contain real data.
        """
        return torch.from_numpy(self._reordered(rows)).to(self.device)

    def token_order(self, length: int) -> np.ndarray:
        """Returns the permutation of tokens that gives the context shards equal work.

        The whole model uses this order.
        """
        return np.arange(length) if self.sharding is None else self.sharding.token_order(length)

    def _reordered(self, rows: np.ndarray) -> np.ndarray:
        return rows.take(self.token_order(rows.shape[1]), axis=1)

    def scalar(self, value: float) -> Tensor | float:
        """Wraps a number that changes from step to step, in a form that causes no recompilation."""
        return value

    def counter(self, value: int) -> Tensor:
        """Returns a step count in the form that AdamW keeps in its state."""
        return torch.tensor(float(value))

    def seed_step(self, step: int, stream: int = 0) -> int:
        """Seeds the random numbers from the run's seed and the step, so that a resumed run repeats them.

        Processes that need different random numbers pass different values of `stream`. Returns the derived seed.
        """
        seed = int(np.random.SeedSequence([self.config.seed, step, stream]).generate_state(1)[0])
        torch.manual_seed(seed)
        return seed

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.train.precision == "bfloat16")

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns the cross-entropy at each of this process's tokens, [B, tokens], with 0 where there is no target."""
        logits, targets = self.own_tokens(logits), self.own_tokens(targets)
        flat = logits.flatten(0, 1).float()
        return F.cross_entropy(flat, targets.flatten().long(), ignore_index=NO_TARGET, reduction="none").view_as(
            targets
        )

    def own_tokens(self, x: Tensor) -> Tensor:
        """Returns this process's tokens of [B, S, ...], as a plain tensor."""
        return x

    def over_tokens(self, part: Tensor) -> Tensor:
        """Adds up the parts of the processes that hold other tokens of the same rows. There is no gradient."""
        return part

    def in_turn(self, tensors: list[Tensor]) -> None:
        """Makes a compiler finish all these tensors before it uses any of them."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def total(self, part: Tensor) -> Tensor:
        """Adds up the processes' parts of a loss."""
        return part

    def total_of_rows(self, part: Tensor) -> Tensor:
        """Adds up the processes' parts of a loss, of which each covers whole rows."""
        return part

    def greatest(self, part: Tensor) -> Tensor:
        """Returns the greatest of the processes' values, for each element."""
        return part

    def map_matrices(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns `function(x)`, which needs whole matrices, the last two dimensions of a tensor like a weight."""
        return function(x)

    def scale(self, weight: Tensor, factors: Tensor) -> None:
        """Multiplies a weight in place by an ordinary tensor that broadcasts to it."""
        weight.mul_(factors)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def launch(self) -> None:
        """Starts the work that a lazy device has recorded since the last call, without waiting for it to finish."""

    def ops_on_the_host(self) -> list[str]:
        return []

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        """Profiles the host and the device. The file's name holds the time, so it replaces no earlier trace."""
        write = torch.profiler.tensorboard_trace_handler(str(folder), f"process-{self.hosts.index}")
        return torch.profiler.profile(on_trace_ready=write)

    def save_planner(self) -> dcp.SavePlanner:
        return dcp.DefaultSavePlanner()

    def load_planner(self) -> dcp.LoadPlanner:
        return dcp.DefaultLoadPlanner()


def _compiling(
    run_block: Callable[..., BlockResult], device: torch.device, recompute: bool
) -> Callable[..., BlockResult]:
    """Compiles block by block, so that blocks with equal settings share a graph. TorchTPU needs static shapes."""
    compiled = torch.compile(_forward, backend=COMPILERS.get(device.type, "inductor"), dynamic=False)

    def call(block: Block, *inputs: Tensor) -> BlockResult:
        for x in inputs:  # einops notes each new type of tensor, and the graph would be compiled again after that.
            rearrange(x, "... -> ...")
        with torch_compat.recompile_limit(_MOST_GRAPHS):
            return compiled(block, *inputs)

    return (lambda block, *inputs: run_block(functools.partial(call, block), *inputs)) if recompute else call


def _forward(block: Block, *inputs: Tensor) -> BlockResult:
    return block(*inputs)


def refuse_scan_layers(config: RunConfig, device: str) -> None:
    if config.model.scan_layers:
        raise InputError(f"model.scan_layers needs device xla, not {device}: set it to false")
