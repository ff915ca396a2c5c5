"""Loads the weights of Megatron's SelfAttention into a SparseSelfAttention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megattn.layers.self_attention import SparseSelfAttention

_RENAMED = {
    "core_attention.softmax_offset": "sinks",
    # Transformer Engine fuses each latent's norm into the projection that follows it.
    "linear_q_up_proj.layer_norm_weight": "q_layernorm.weight",
    "linear_kv_up_proj.layer_norm_weight": "kv_layernorm.weight",
}


def load_megatron_weights(layer: SparseSelfAttention, state_dict: Mapping[str, Any], prefix: str = "") -> None:
    """Copies one Megatron layer's weights into `layer`.

    If a weight is missing, left over or of the wrong shape, this raises a ValueError and copies nothing.

    Args:
        layer: A layer built from the same settings, for example by `AttentionConfig.from_megatron`.
        state_dict: The weights as whole tensors, not as one tensor-parallel rank's shards.
        prefix: The common prefix of the layer's keys, such as "decoder.layers.0.self_attention".
    """
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
    given = {_RENAMED.get(name, name): state_dict[prefix + name] for name in names if "_extra_state" not in name}
    given = {name: x for name, x in given.items() if x is not None}
    own = layer.state_dict()
    if fused := [name for name in given if ".layer_norm_" in name and "_up_proj" not in name]:
        raise ValueError(
            f"{prefix}{fused[0]} is the block's input norm, which Transformer Engine fuses into a projection: load it "
            "into a norm before the layer, and take it out of state_dict"
        )
    if missing := [name for name in own if name not in given]:
        raise ValueError(f"state_dict has no {prefix}{missing[0]}: check the prefix, and the layer's biases and norms")
    if extra := [name for name in given if name not in own]:
        raise ValueError(f"the layer has no place for {prefix}{extra[0]}: check the prefix, and its biases and norms")
    for name, x in given.items():
        if x.shape != own[name].shape:
            raise ValueError(
                f"{prefix}{name} has shape {tuple(x.shape)}, but the layer needs {tuple(own[name].shape)}: "
                "check the head counts, and join tensor-parallel shards first"
            )
    layer.load_state_dict(given)
