"""Finds the kernel calls that one chip makes in a training step of a config, with no device and no data."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megattn.backends.pallas.bridges import outline_of
from megattn.backends.self_check.outline import Outline, parts_of
from megattn.core.serialization import deserialize
from megattn.core.split import Split
from megattn.layers.config import AttentionConfig
from megattn.layers.self_attention import SparseSelfAttention
from megattn.training.schema import MeshConfig, RunConfig


def chip_part(config: RunConfig, layer: AttentionConfig, device_type: str) -> Outline:
    """Runs the layer on meta tensors, and cuts the call that reaches the kernel as the config's mesh would."""
    shape, dtype = (config.train.part_size, config.data.seq_length), getattr(torch, config.train.precision)
    with torch.device("meta"), _Spy() as spy:
        module = SparseSelfAttention(dataclasses.replace(layer, backend="pallas")).to(dtype)
        ids = torch.zeros(shape, dtype=torch.int32)
        module(torch.zeros(*shape, layer.hidden_size, dtype=dtype), segment_ids=ids, position_ids=ids)
    whole = spy.outline._replace(trains=True).with_settings(split=_split(config.mesh))
    return parts_of(whole, [0] * len(config.mesh.shape) if device_type == "tpu" else None)[0]


def _split(mesh: MeshConfig) -> Split | None:
    if mesh.size == 1:
        return None
    split = Split(tuple(mesh.shape), tuple(mesh.shape.values()), tuple(range(mesh.size)), ("data", "fsdp"), ("tensor",))
    context: dict[str, Any] = {"sequence": ("context",), "strategy": mesh.context_strategy}
    context |= {"balanced": mesh.reorders_tokens, "chunk_size": mesh.context_chunk_size}
    return dataclasses.replace(split, **context) if mesh.context > 1 else split


class _Spy(TorchDispatchMode):
    outline: Outline

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.megattn.pallas_forward.default:
            self.outline = outline_of(deserialize(args[0]), tuple((x.shape, x.dtype) for x in args[1]))
        return op(*args, **kwargs or {})
