"""Hands one layer's keys and values on to later layers that have none of their own."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Handed(NamedTuple):
    key: Tensor  # [B, S or slots, G, D], after its norm and RoPE
    value: Tensor
    tokens: tuple[int, ...]  # the call's rows and length
    cached: Any = None  # with a cache: the layer's mask, the new tokens' places, what they see, and `max_length`


class SharedKV:
    """Pass one to a layer as `shared_kv`, and then to each layer with `shares_kv` that takes its keys and values."""

    def __init__(self) -> None:
        self._handed: Handed | None = None


def hand_on(shared: SharedKV | None, key: Tensor, value: Tensor, hidden: Tensor, cached: Any = None) -> None:
    if shared is not None:
        shared._handed = Handed(key, value, tuple(hidden.shape[:2]), cached)


def taken(layer: Any, shared: Any, hidden: Tensor, cache: Any) -> Handed | None:
    """Checks a call's `shared_kv`. Returns what it holds if the layer has `shares_kv`."""
    config = layer.config
    if shared is not None and not isinstance(shared, SharedKV):
        raise TypeError(f"shared_kv must be a megattn.SharedKV, got {type(shared).__name__}")
    if shared is not None and config.multi_latent_attention:
        raise ValueError("latent attention shares no keys and values: leave out shared_kv")
    if not config.shares_kv:
        return None
    if shared is None or (handed := shared._handed) is None or cache is not None:
        raise ValueError(
            "a layer with shares_kv takes no cache, and needs the shared_kv that an earlier layer was given"
        )
    wanted, found = (*hidden.shape[:2], config.kv_heads, config.head_size), (*handed.tokens, *handed.key.shape[2:])
    if wanted != found:
        raise ValueError(f"shared_kv is from a call with rows, tokens, KV heads and channels {found}, not {wanted}")
    if handed.cached is not None and handed.cached[0] != layer.mask:
        raise ValueError(f"shared_kv holds a cache for the mask {handed.cached[0]}, but this layer's is {layer.mask}")
    return handed
