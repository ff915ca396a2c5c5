"""The settings of one attention layer. This module imports without torch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from megattn import masks
from megattn.backends import check_backend
from megattn.common.fields import Checked, Count, Positive, Rate, Rule, Share
from megattn.common.imports import FORMS, is_reference, load_function
from megattn.core.tiling import Tiles, Tiling
from megattn.layers import megatron_settings
from megattn.masks.bands import band
from megattn.masks.queries import check_fits

_Reference = Annotated[str, Rule(is_reference, f"a function named as {FORMS}")]
_Window = Annotated[
    tuple[int, int], Rule(lambda x: min(x) >= -1, "a pair [left, right] of key counts, -1 for no limit")
]


@dataclass(frozen=True)
class AttentionConfig(Checked):
    """The settings of a `SparseSelfAttention`, under Megatron's names where Megatron has one.

    A query sees the keys that `causal`, `window_size`, `chunk_size`, `mask` and `mask_mod` all allow.
    """

    hidden_size: Count
    num_attention_heads: Count
    num_query_groups: Count | None = None  # KV heads; None gives each query head its own
    kv_channels: Count | None = None  # head size; None is hidden_size / num_attention_heads

    causal: bool | None = None  # None is True, unless `mask` is given
    window_size: _Window | None = None  # Hugging Face's sliding_window W is (W - 1, 0)
    chunk_size: Count | None = None
    mask: masks.Mask | None = None
    mask_mod: _Reference | None = None

    softmax_scale: float | None = None  # None is 1 / sqrt(head size)
    softcap: Positive | None = None
    score_mod: Literal["alibi", "relative_bias"] | _Reference | Callable[..., Any] | None = None
    relative_attention_num_buckets: Count | None = None  # these two are for relative_bias; None is 32 and 128
    relative_attention_max_distance: Count | None = None
    learnable_sinks: bool = False
    attention_dropout: Rate = 0.0
    output_dropout: Rate = 0.0

    add_bias_linear: bool = False  # on both projections
    add_qkv_bias: bool = False  # on linear_qkv, whatever add_bias_linear says
    qk_layernorm: bool = False  # RMSNorm over each query and key head, before RoPE
    layernorm_epsilon: Positive = 1e-5

    rotary_base: Positive = 10000.0
    rotary_percent: Share = 1.0  # of each head's channels; 0 turns RoPE off
    rotary_interleaved: bool = False

    backend: str = "auto"
    tiling: Tiling | None = None  # of the Pallas kernel; a mapping of its fields serves too

    def __post_init__(self) -> None:
        if isinstance(self.tiling, dict):
            object.__setattr__(self, "tiling", _tiling_from(self.tiling))
        super().__post_init__()
        check_backend(self.backend, self.tiling)
        self._check_heads()
        self._check_buckets()
        if self.is_causal and self.window_size and self.window_size[1] > 0:
            raise ValueError(
                f"window_size {list(self.window_size)} looks {self.window_size[1]} keys ahead, which a causal layer "
                f"cannot: set causal to false, or use [{self.window_size[0]}, 0]"
            )
        if self.rotary_percent and (self.rotary_channels % 2 or not self.rotary_channels):
            raise ValueError(
                f"rotary_percent {self.rotary_percent} of head size {self.head_size} is {self.rotary_channels} "
                "channels, but RoPE turns pairs: make it even and at least 2, or set rotary_percent to 0"
            )
        if self.mask is not None:
            check_fits(self.mask, self.num_attention_heads)

    @classmethod
    def from_megatron(cls, settings: Any, layer_number: int | None = None, **changes: Any) -> AttentionConfig:
        """From a Megatron TransformerConfig, or a Megatron or NeMo YAML file or block of one.

        Args:
            settings: The config object, a mapping, or a file's path.
            layer_number: Counted from 1. Needed when only some layers have a window or RoPE.
            **changes: Fields of this class, and `position_embedding_type`, which a TransformerConfig lacks.
        """
        return cls(**megatron_settings.fields(settings, layer_number, changes))

    def _check_buckets(self) -> None:
        buckets, distance = self.relative_attention_num_buckets, self.relative_attention_max_distance
        if (buckets or distance) and self.score_mod != "relative_bias":
            raise ValueError(
                "relative_attention_num_buckets and relative_attention_max_distance are for score_mod relative_bias, "
                f"but score_mod is {self.score_mod}: set it, or remove them"
            )
        buckets, distance = self.relative_buckets
        if not 4 <= buckets < 2 * distance:
            raise ValueError(
                f"relative_attention_num_buckets {buckets} must be at least 4, and below twice "
                f"relative_attention_max_distance {distance}"
            )

    @property
    def relative_buckets(self) -> tuple[int, int]:
        return self.relative_attention_num_buckets or 32, self.relative_attention_max_distance or 128

    def _check_heads(self) -> None:
        if self.kv_channels is None and self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads {self.num_attention_heads} must divide hidden_size {self.hidden_size}, "
                "unless kv_channels sets the head size"
            )
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"num_query_groups {self.kv_heads} must divide num_attention_heads {self.num_attention_heads}"
            )

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def qkv_size(self) -> int:
        return (self.num_attention_heads + 2 * self.kv_heads) * self.head_size

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * self.rotary_percent)

    @property
    def is_causal(self) -> bool:
        return self.mask is None if self.causal is None else self.causal

    def build_mask(self) -> masks.Mask | None:
        """The layer's whole mask, or None when every query sees every key."""
        parts = [] if self.mask is None else [self.mask]
        left, right = self.window_size or (-1, -1)
        if self.is_causal:
            right = 0
        if (window := band(left, right)) is not None:
            parts.append(window)
        if self.chunk_size:
            parts.append(masks.chunked(self.chunk_size))
        if self.mask_mod:
            parts.append(masks.from_mod(load_function("mask_mod", self.mask_mod)))
        return functools.reduce(operator.and_, parts) if parts else None


def _tiling_from(passes: dict[str, Any]) -> Tiling:
    try:
        return Tiling(**{name: Tiles(**tiles) if isinstance(tiles, dict) else tiles for name, tiles in passes.items()})
    except TypeError:
        raise ValueError(f"tiling must map forward and backward to {{query, key, heads}}, got {passes}") from None
    except ValueError as error:
        raise ValueError(f"tiling: {error}") from None
