"""Shards weights so that each use gathers them, in a way that torch.compile can follow.

FSDP2 gathers in hooks, which the compiler cannot see. TorchTPU overlaps a collective with computation only within one
graph, so its makers recommend this design, which is known as SimpleFSDP.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, empty
from torch.utils.checkpoint import checkpoint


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
