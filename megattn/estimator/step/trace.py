"""Records the trainer's own step, on tensors that have a shape and a sharding but no storage."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor

from megattn.config.schema import RunConfig
from megattn.data.load import vocab_size
from megattn.data.rows import Batch
from megattn.data.tokenizer import load_tokenizer
from megattn.estimator.step.compiler import placed_like, topology_devices
from megattn.hardware import devices, xla_compat
from megattn.hardware.chips import Slice
from megattn.integrations.models import empty_model
from megattn.models.base import Model
from megattn.models.config import ModelConfig
from megattn.models.weights import StoredWeights
from megattn.parallel.layout import PartitionSpec
from megattn.training.frozen import frozen_tensors, objective_of
from megattn.training.optimizer import make_optimizer
from megattn.training.runtimes.base import Shared
from megattn.training.runtimes.xla import XlaRuntime
from megattn.training.step import prepare_update, set_steps_done, train_step


class RecordedStep(NamedTuple):
    graph: bytes  # a serialized HloModuleProto
    inputs: dict[int, str]  # the sharding of each input that the step overwrites or frees, by its position
    token_order: Callable[[int], np.ndarray]
    frozen: ModelConfig | None  # of a second model that the step runs


def model_of(config: RunConfig) -> Model:
    """Returns it without weights, with those frozen that the run would freeze."""
    model = empty_model(config.model, _vocab_size(config))
    model.freeze(config.train.freeze)
    return model


def trace_step(config: RunConfig, target: Slice, *, placed: bool = True) -> RecordedStep:
    """Records the graph of the last accumulation step together with the optimiser update.

    This graph also holds the gradients of the earlier accumulation steps, so it is the one that needs the most memory.
    With `placed`, the mesh follows the slice's links, which only libtpu knows.
    """
    with placed_like(topology_devices(target.name)) if placed else contextlib.nullcontext(), warnings.catch_warnings():
        # From its second call on, use_spmd warns of its own variable.
        warnings.filterwarnings("ignore", "XLA_USE_SPMD")
        runtime, settings = _Recorder(config), config.train
    model = runtime.build_model(_vocab_size(config), from_pretrained=False)
    optimizer = make_optimizer(model, runtime)
    objective = objective_of(model, runtime, None, loads=False)
    set_steps_done(optimizer, 1, runtime)
    if settings.accumulation_steps > 1:
        for parameter in optimizer.state:
            parameter.grad = runtime.zeros_like(parameter)
    microbatch = Batch(*np.zeros((4, settings.microbatch_size, config.data.seq_length), np.int32))
    prepare_update(optimizer, settings.steps, runtime)
    with devices.lowering_for(target.chip):
        results = train_step(model, optimizer, [microbatch], microbatch.targets.size, runtime, None, objective)

    state = [tensor for tensors in optimizer.state.values() for tensor in tensors.values()]
    state += frozen_tensors(model, objective).values()
    placeholders, shardings = zip(*runtime.placeholders, strict=True)
    graph, positions = xla_compat.export_with_inputs([*results, *model.parameters(), *state], placeholders)
    return RecordedStep(
        graph,
        dict(zip(positions, shardings, strict=True)),
        runtime.token_order,
        None if objective.frozen is None else objective.frozen.config,
    )


class _Recorder(XlaRuntime):
    """A runtime that only records a graph.

    Weights, gradients and optimiser state are placeholders, and nothing runs.
    """

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.placeholders: list[tuple[Tensor, str]] = []

    def first_weights(self, model: Model, stored: StoredWeights | None, shared: Shared) -> Iterator[tuple[str, Tensor]]:
        specs = model.weight_specs()
        for name, parameter in list(model.named_parameters()):
            if name not in shared:
                yield name, self._placeholder(parameter.shape, specs.get(name, ()))

    def zeros_like(self, parameter: Tensor) -> Tensor:
        spec = self.specs[parameter]
        return self.mark(self._placeholder(parameter.shape, spec), spec)

    def counter(self, value: int) -> Tensor:
        return self._placeholder(torch.Size(), ())

    def launch(self) -> None:
        pass

    def _placeholder(self, shape: torch.Size, spec: PartitionSpec) -> Tensor:
        """Returns a tensor that has a shape but no storage.

        A placeholder cannot carry a sharding annotation. So its sharding is noted for the compiler, and the model gets
        a copy, which can be annotated.
        """
        placeholder = xb.create_placeholder_tensor(shape, torch.float32)
        self.placeholders.append((placeholder, xla_compat.sharding_of(self.mark(placeholder * 1, spec))))
        return placeholder * 1


def _vocab_size(config: RunConfig) -> int:
    """Returns the vocabulary size. If the config states the size, no tokenizer is loaded, which saves a download."""
    name = config.data.tokenizer
    return vocab_size(config, None if config.model.vocab_size or name is None else load_tokenizer(name))
