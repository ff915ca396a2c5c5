"""Trains on the ranks that `torchrun` starts, one for each device.

FSDP2 handles the data and fsdp axes, unless the blocks are compiled. DTensors handle the context and tensor axes.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, empty
from torch.utils.checkpoint import checkpoint

from megattn.common.errors import InputError
from megattn.config.schema import MeshConfig, RunConfig
from megattn.models.base import Model
from megattn.models.weights import StoredWeights
from megattn.parallel import Sharding
from megattn.parallel.layout.dtensor import DTensorLayout
from megattn.training.runtimes.base import Runtime, Shared


class RanksRuntime(Runtime):
    """A runtime in which each data-parallel rank passes its own rows through the model.

    The mesh that the model sees therefore has only the context and tensor axes.
    """

    def __init__(self, kind: str, config: RunConfig) -> None:
        config = config.on_devices(int(os.environ["WORLD_SIZE"]), "ranks")
        _check_supported(kind, config)
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else kind)
        if kind == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group({"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "tpu": "cpu:gloo,tpu:tpu_dist"}[kind])
        super().__init__(device, config)

        axes = {axis: size for axis, size in config.mesh.shape.items() if size > 1 or axis == "fsdp"}
        mesh = self._mesh = init_device_mesh(kind, tuple(axes.values()), mesh_dim_names=tuple(axes))
        self._row_mesh = mesh[tuple(axis for axis in axes if axis in ("data", "fsdp"))]
        self.row_shards = self._row_mesh.size()
        self._row_shard = self.hosts.index // (self.hosts.count // self.row_shards)
        if inner := tuple(axis for axis in axes if axis in ("context", "tensor")):
            heads, sequence = (axis if axis in inner else None for axis in ("tensor", "context"))
            strategy = config.mesh.context_strategy if sequence else "all_gather"
            balanced, chunk_size = config.reorders_tokens, config.mesh.context_chunk_size if sequence else None
            self.sharding = Sharding(mesh[inner], None, heads, sequence, strategy, balanced, chunk_size=chunk_size)

    def __str__(self) -> str:
        return f"{self.device.type} ({self.hosts.count} ranks, {self.config.mesh})"

    def place_weights(self, model: Model, stored: StoredWeights | None, shared: Shared) -> None:
        model.layout.shard(model, model.weight_specs())
        _check_even(model, self.config.mesh)
        if self.config.train.compile:
            shard_weights(model, self._mesh, self._row_mesh)
        else:
            # By default the root would stay gathered after validation, and a checkpoint would not find its shards.
            for module in (*model.apart(), model):
                fully_shard(
                    module, mesh=self._row_mesh, shard_placement_fn=unsplit_dimension, reshard_after_forward=True
                )
        super().place_weights(model, stored, shared)

    def set_weight(self, weight: Tensor, values: Tensor) -> None:
        assert isinstance(weight, DTensor)
        weight.copy_(distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None))

    def load_weight(self, stored: StoredWeights, name: str, weight: Tensor) -> None:
        """Reads only this rank's shard, which it finds as torch's checkpoints do."""
        assert isinstance(weight, DTensor)
        (shard,) = weight.__create_chunk_list__()
        stored.fill(name, weight.to_local(), shard.offsets)

    def held_rows(self, count: int) -> np.ndarray:
        return np.arange(count) // (count // self.row_shards) == self._row_shard

    def place_rows(self, rows: np.ndarray) -> Tensor:
        return super().place_rows(rows[self.held_rows(len(rows))])

    def seed_step(self, step: int, stream: int = 0) -> int:
        return super().seed_step(step, self._row_shard)

    def own_tokens(self, x: Tensor) -> Tensor:
        sharding = self.sharding
        return x if sharding is None else DTensorLayout(sharding, False).local(x, ((), sharding.sequence))

    def over_tokens(self, part: Tensor) -> Tensor:
        if self.config.mesh.context > 1:
            dist.all_reduce(part, group=self._mesh.get_group("context"))
        return part

    def backward(self, loss: Tensor) -> None:
        # FSDP2 averages the ranks' gradients, but we need their sum.
        (loss * (1 if self.config.train.compile else self.row_shards)).backward()

    def total(self, part: Tensor) -> Tensor:
        # Every tensor rank holds the same part of the loss, so we divide to count that part only once.
        return _sum_over_ranks(part / self.config.mesh.tensor)

    def total_of_rows(self, part: Tensor) -> Tensor:
        return self.total(part / self.config.mesh.context)

    def greatest(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, dist.ReduceOp.MAX)
        return part

    def map_matrices(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Each rank computes every matrix of which it holds a part. A stack of experts is cut between its matrices."""
        assert isinstance(x, DTensor)
        kept = [each if x.dim() > 2 and each.is_shard(0) else Replicate() for each in x.placements]
        found = function(x.redistribute(placements=kept).to_local()).contiguous()
        whole = DTensor.from_local(found, x.device_mesh, kept, shape=x.shape, stride=x.stride())
        return whole.redistribute(placements=x.placements)

    def scale(self, weight: Tensor, factors: Tensor) -> None:
        assert isinstance(weight, DTensor)
        (shard,) = weight.__create_chunk_list__()
        box = tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.sizes, strict=True))
        weight.to_local().mul_(factors.expand(weight.shape)[box])

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return _sum_over_ranks(torch.stack([_squares_per_copy(gradient) for gradient in gradients]).sum()).sqrt()


def _sum_over_ranks(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def _squares_per_copy(x: Tensor) -> Tensor:
    """Returns the local shard's sum of squares, divided by the number of ranks that hold a copy of the shard."""
    assert isinstance(x, DTensor)
    copies = math.prod(
        n for n, placement in zip(x.device_mesh.shape, x.placements, strict=True) if not placement.is_shard()
    )
    return x.to_local().square().sum() / copies


def _check_even(model: Model, mesh: MeshConfig) -> None:
    """FSDP pads only the first dimension of a weight. The second is the hidden size, or the rank of a latent."""
    for name, weight in model.named_parameters():
        if unsplit_dimension(weight).dim and weight.shape[1] % mesh.fsdp:
            raise InputError(
                f"{name} has {weight.shape[1]} inputs, which must be a multiple of {mesh.fsdp} with torchrun on the "
                f"mesh {mesh}: change mesh.fsdp, or the layer's q_lora_rank or kv_lora_rank"
            )


def _check_supported(kind: str, config: RunConfig) -> None:
    mesh = config.mesh
    if kind == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        raise InputError(
            f"torchrun started more ranks than the {torch.cuda.device_count()} GPUs: lower --nproc-per-node"
        )
    if mesh.slices > 1:
        raise InputError(f"mesh.slices {mesh.slices} counts TPU slices: with torchrun set it to 1")
    if mesh.tensor > 1:
        sizes = {"model.attention.hidden_size": (config.model.hidden_size, mesh.fsdp)}
        for layer in config.model.pattern():
            if layer.multi_latent_attention:  # Its projections hold whole heads, which mesh.tensor divides.
                continue
            shards = mesh.tensor * (mesh.fsdp if layer.add_qkv_bias or layer.add_bias_linear else 1)
            sizes[f"linear_qkv's width with {layer.num_attention_heads} heads"] = (layer.qkv_size, shards)
        for name, (size, shards) in sizes.items():
            if size % shards:
                raise InputError(f"{name}, {size}, must be a multiple of {shards} with torchrun on the mesh {mesh}")


def shard_weights(model: nn.Module, mesh: DeviceMesh, rows: DeviceMesh) -> None:
    """Shards a model on the meta device over `rows`, the leading axes of `mesh`, of which the last is fsdp.

    The parameters keep their names. As attributes they are gathered, and their gradients are summed over `rows`.
    """
    for module in model.modules():
        inner = {}
        for name, weight in list(module.named_parameters(recurse=False)):
            own = weight.placements if isinstance(weight, DTensor) else ()
            placements = [*[Replicate()] * (rows.ndim - 1), unsplit_dimension(weight), *own]
            sharded = empty(weight.shape, device_mesh=mesh if own else rows, placements=placements)
            module.register_parameter(name, nn.Parameter(sharded))
            inner[name] = weight.device_mesh if isinstance(weight, DTensor) else None
        if inner:
            module.__class__ = _gathering(type(module), tuple(inner.items()))  # type: ignore[arg-type]


def unsplit_dimension(weight: nn.Parameter) -> Shard:
    """Returns the placement for FSDP, on a dimension of `weight` that the tensor axis does not split.

    Splitting one dimension twice would work only if both splits were even.
    """
    return Shard(1 if isinstance(weight, DTensor) and weight.dim() == 2 and Shard(0) in weight.placements else 0)


@functools.cache  # Blocks share a compiled graph only if their modules are of the same classes.
def _gathering(kind: type, weights: tuple[tuple[str, DeviceMesh | None], ...]) -> type:
    def attribute(name: str, inner: DeviceMesh | None) -> property:
        def read(module: nn.Module) -> Tensor:
            weight = module._parameters[name]
            assert isinstance(weight, DTensor)
            # The backward pass gathers again, so that no whole weight is kept. Dynamo also reads some weights outside
            # its graph, and a checkpoint there would upset that of `model.recompute`.
            if torch.compiler.is_dynamo_compiling():
                return checkpoint(functools.partial(_gathered, inner=inner), weight, use_reentrant=False)
            return _gathered(weight, inner)

        return property(read)

    return type(kind.__name__, (kind,), {name: attribute(name, inner) for name, inner in weights})


def _gathered(weight: DTensor, inner: DeviceMesh | None) -> Tensor:
    count = weight.device_mesh.ndim - (0 if inner is None else inner.ndim)
    own = list(weight.placements[count:])
    whole = weight.redistribute(placements=[Replicate()] * count + own)
    local = whole.to_local(grad_placements=[Partial()] * count + own)
    return local if inner is None else DTensor.from_local(local, inner, own, shape=weight.shape, stride=weight.stride())
