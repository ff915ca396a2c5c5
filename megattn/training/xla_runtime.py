"""A torch_xla SPMD mesh, of TPU chips or of virtual CPU devices."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn

from megattn._errors import InputError
from megattn.parallel import Sharding
from megattn.training.model import GPT
from megattn.training.runtime import Runtime
from megattn.training.schema import RunConfig

_AXES = ("data", "fsdp", "tensor")
_ROWS = ("data", "fsdp")
# By module name, for weights [out, in]. The attention layer shards its own, and the norms are replicated.
_COLUMN_PARALLEL, _ROW_PARALLEL = ("tensor", "fsdp"), ("fsdp", "tensor")
_WEIGHTS = {"down": _ROW_PARALLEL} | dict.fromkeys(("embedding", "head", "gate", "up"), _COLUMN_PARALLEL)


class XlaRuntime(Runtime):
    compiles = True

    def __init__(self, config: RunConfig) -> None:
        xr.use_spmd()
        super().__init__(torch_xla.device(), config)
        shape = _mesh_shape(config, xr.global_runtime_device_count())
        self._mesh = xs.Mesh(np.arange(math.prod(shape)), shape, _AXES)
        if self._mesh.size() > 1:
            self.sharding = Sharding(self._mesh, batch=_ROWS, heads="tensor")
        torch_xla.manual_seed(config.seed)

    def __str__(self) -> str:
        shape = " ".join(f"{axis}={size}" for axis, size in self._mesh.shape().items())
        return f"xla ({'virtual CPU devices' if xr.device_type() == 'CPU' else xr.device_type()}, {shape})"

    def place_model(self, model: GPT) -> GPT:
        super().place_model(model)
        if self.sharding is not None:
            for name, module in model.named_modules():
                if spec := _WEIGHTS.get(name.rpartition(".")[2]):
                    xs.mark_sharding(module.weight, self._mesh, spec)
            for module in (model.embedding, *model.blocks):
                module.register_forward_hook(self._split_by_rows)
        return model

    def _split_by_rows(self, _module: nn.Module, _inputs: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        """Pins the residual stream, so that the compiler gathers FSDP's weights and leaves the activations split."""
        return xs.mark_sharding_with_gradients(hidden, self._mesh, (_ROWS, None, None))

    def place_rows(self, rows: np.ndarray) -> Tensor:
        tensor = super().place_rows(rows)
        if self.sharding is not None:
            xs.mark_sharding(tensor, self._mesh, (_ROWS, None))
        return tensor

    def scalar(self, value: float) -> Tensor:
        # torch_xla would compile a 0-d tensor into the graph whenever it holds 0 or 1.
        return torch.tensor([value], dtype=torch.float32).to(self.device)[0]

    def launch(self) -> None:
        torch_xla.sync()


def _mesh_shape(config: RunConfig, devices: int) -> tuple[int, int, int]:
    if xr.process_count() > 1:
        raise InputError(f"this slice has {xr.process_count()} hosts, but the trainer supports only one yet")
    mesh = config.mesh
    data = mesh.data or max(devices // mesh.size, 1)
    if data * mesh.fsdp * mesh.tensor != devices:
        raise InputError(
            f"mesh.data {data} x mesh.fsdp {mesh.fsdp} x mesh.tensor {mesh.tensor} must equal the {devices} devices; "
            "mesh.data=null takes those that the other axes leave"
        )
    try:
        dataclasses.replace(config, mesh=dataclasses.replace(mesh, data=data))  # checks the batch against `data`
    except ValueError as error:
        raise InputError(str(error)) from None
    return data, mesh.fsdp, mesh.tensor
