"""The settings of one attention layer. This module imports without torch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from megattn import masks
from megattn.backends import check_backend
from megattn.common.fields import Checked, Count, Natural, Positive, Rate, Rule, Share, checked, hints
from megattn.common.imports import FORMS, from_integrations, is_reference, load_function
from megattn.core.tiling import Tiles, Tiling
from megattn.layers.rope_scaling import FIELD_OF, check_channels, follows_length, read_scaling, yarn_gain
from megattn.layers.selectors.settings import Selector, read_selector
from megattn.masks.bands import Chunked, RowChunks, band
from megattn.masks.base import MAX_LENGTH
from megattn.masks.queries import check_fits

_Reference = Annotated[str, Rule(is_reference, f"a function named as {FORMS}")]
_Window = Annotated[
    tuple[int, int], Rule(lambda x: min(x) >= -1, "a pair [left, right] of key counts, -1 for no limit")
]
# These are Megatron's defaults, which are DeepSeek's sizes.
_LATENT_SIZES = {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}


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

    # A new field goes last, and its default leaves the layer as it was. An older pickle then reads that default.
    rope_scaling: Mapping[str, Any] | None = None  # Hugging Face's mapping
    chunk_by_document: bool = True  # False counts the chunks from the start of the row
    attention_output_gate: bool = False  # a sigmoid gate on each channel of attention's output

    qk_l2_norm: bool = False  # like qk_layernorm, with no weights
    qk_norm_across_heads: bool = False  # one norm over all of a token's query heads, and one over its key heads
    qk_norm_after_rope: bool = False
    layernorm_zero_centered_gamma: bool = False  # a norm multiplies by 1 + weight

    query_temperature: float | None = None  # q grows by 1 + this * log(1 + (position + offset) // interval)
    query_temperature_interval: Count | None = None  # None is 8192
    query_temperature_offset: Natural | None = None  # None is 1

    multi_latent_attention: bool = False
    q_lora_rank: Count | None = None  # None projects the queries directly
    kv_lora_rank: Count | None = None  # None is 512
    qk_head_dim: Count | None = None  # the channels of a head that RoPE leaves alone; None is 128
    qk_pos_emb_head_dim: Count | None = None  # None is 64
    v_head_dim: Count | None = None  # None is 128

    selector: Selector | None = None  # chooses each token's blocks of keys; a mapping of its fields serves too
    first_tokens: Count | None = None  # of its document, which a query sees beside its window

    v_l2_norm: bool = False  # RMSNorm without weights over each value head
    keys_as_values: bool = False  # The values are the keys, as they are before their norm and RoPE.
    shares_kv: bool = False  # The layer projects only queries, and takes an earlier layer's keys and values.

    def __post_init__(self) -> None:
        if isinstance(self.selector, Mapping):
            object.__setattr__(self, "selector", read_selector(self.selector))
        if isinstance(self.tiling, dict):
            object.__setattr__(self, "tiling", _tiling_from(self.tiling))
        super().__post_init__()
        check_backend(self.backend, self.tiling)
        self._read_rope_scaling()
        self._check_parents()
        self._check_latent()
        self._check_sharing()
        self._check_heads()
        self._check_buckets()
        self._check_selector()
        if self.is_causal and self.window_size and self.window_size[1] > 0:
            raise ValueError(
                f"window_size {list(self.window_size)} looks {self.window_size[1]} keys ahead, which a causal layer "
                f"cannot: set causal to false, or use [{self.window_size[0]}, 0]"
            )
        if self.rotary_percent and (self.rotary_channels % 2 or not self.rotary_channels):
            raise ValueError(
                f"rotary_percent {self.rotary_percent} of head size {self._rotary_width} is {self.rotary_channels} "
                "channels, but RoPE turns pairs: make it even and at least 2, or set rotary_percent to 0"
            )
        if self.rope_scaling is not None and self.rotary_channels:
            check_channels(self.rope_scaling, self.rotary_channels, self.rotary_base)
        if self.mask is not None:
            check_fits(self.mask, self.num_attention_heads)

    @classmethod
    def from_megatron(cls, settings: Any, layer_number: int | None = None, **changes: Any) -> AttentionConfig:
        """From a Megatron TransformerConfig, or a Megatron or NeMo YAML file or block of one.

        Args:
            settings: The config object, a mapping, or a file's path.
            layer_number: Counted from 1. Needed when only some layers have a window or RoPE.
            **changes: Fields of this class, and GPTModel's arguments for RoPE, which a TransformerConfig lacks.
        """
        return cls(**from_integrations("megatron.settings", "fields")(settings, layer_number, changes))

    def _read_rope_scaling(self) -> None:
        if (given := self.rope_scaling) is None:
            return
        for key, name in FIELD_OF.items():
            if given.get(key) is not None:
                value = checked(f"rope_scaling.{key}", given[key], hints(AttentionConfig)[name])
                if getattr(self, name) not in (value, getattr(AttentionConfig, name)):
                    raise ValueError(f"rope_scaling.{key} is {value}, but {name} is {getattr(self, name)}: remove one")
                object.__setattr__(self, name, value)
        plain = {key: list(x) if isinstance(x, Sequence) and not isinstance(x, str) else x for key, x in given.items()}
        object.__setattr__(self, "rope_scaling", read_scaling(plain))

    def _check_parents(self) -> None:
        """Refuses a setting that only adjusts a feature which is off."""
        if self.qk_layernorm and self.qk_l2_norm:
            raise ValueError("qk_layernorm and qk_l2_norm are both true: keep the first for a norm with weights")
        for parent, is_on, names in (
            ("a window_size with a limit to the left", (self.window_size or (-1,))[0] >= 0, ["first_tokens"]),
            (
                "qk_layernorm or qk_l2_norm",
                self.qk_layernorm or self.qk_l2_norm,
                ["qk_norm_across_heads", "qk_norm_after_rope"],
            ),
            (
                "query_temperature",
                self.query_temperature is not None,
                ["query_temperature_interval", "query_temperature_offset"],
            ),
            ("multi_latent_attention", self.multi_latent_attention, ["q_lora_rank", *_LATENT_SIZES]),
        ):
            if not is_on and (name := self._first_set(names)):
                raise ValueError(f"{name} is {getattr(self, name)}, which needs {parent}: set that, or remove {name}")

    def _check_latent(self) -> None:
        if not self.multi_latent_attention:
            return
        foreign = ["kv_channels", "attention_output_gate", "qk_l2_norm", "qk_norm_across_heads", "qk_norm_after_rope"]
        foreign += ["v_l2_norm", "keys_as_values", "shares_kv"]
        if self.kv_heads != self.num_attention_heads:
            foreign.append("num_query_groups")
        if name := self._first_set(foreign):
            raise ValueError(
                f"{name} is {getattr(self, name)}, but multi_latent_attention has no such setting: "
                f"set it to {'null' if getattr(AttentionConfig, name) is None else 'false'}"
            )

    def _check_sharing(self) -> None:
        foreign = ["v_l2_norm", "keys_as_values", "selector", *["rope_scaling"] * follows_length(self.rope_scaling)]
        if self.shares_kv and (name := self._first_set(foreign)):
            raise ValueError(
                f"{name} is {getattr(self, name)}, but with shares_kv another layer makes the keys: remove it"
            )

    def _check_selector(self) -> None:
        """A selector must rank just the keys that a token may see, by nothing that a later token changes."""
        if (selector := self.selector) is None:
            return
        in_the_way = {
            "score_mod": selector.is_learned,
            "window_size": self.window_size is not None and self.window_size[0] >= 0,
            "causal": not self.is_causal,
            "rope_scaling": self.rotary_channels and follows_length(self.rope_scaling),
        }
        if name := self._first_set(["chunk_size", "mask", "mask_mod", *filter(in_the_way.get, in_the_way)]):
            raise ValueError(
                f"{name} is {getattr(self, name)}, which does not work with the selector {selector.kind}: "
                "set one of the two to null in this layer"
            )
        if selector.head_size and selector.head_size < self.rotary_channels and selector.head_size % 2:
            raise ValueError(f"selector.head_size is {selector.head_size}, but RoPE turns pairs: make it even")

    def _first_set(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if getattr(self, name) is not getattr(AttentionConfig, name)), None)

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
        if not (self.kv_channels or self.multi_latent_attention) and self.hidden_size % self.num_attention_heads:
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
    def has_indexer(self) -> bool:
        return self.selector is not None and self.selector.is_learned

    @property
    def head_size(self) -> int:
        """The channels of a query head, and of a key head."""
        if self.multi_latent_attention:
            return self._latent("qk_head_dim") + self._latent("qk_pos_emb_head_dim")
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def value_size(self) -> int:
        """The channels of a value head."""
        return self._latent("v_head_dim") if self.multi_latent_attention else self.head_size

    @property
    def _rotary_width(self) -> int:
        return self._latent("qk_pos_emb_head_dim") if self.multi_latent_attention else self.head_size

    def _latent(self, name: str) -> int:
        return int(getattr(self, name) or _LATENT_SIZES[name])

    @property
    def scale(self) -> float:
        """The factor on the scores. DeepSeek's YaRN enlarges the default one, for all channels alike."""
        if self.softmax_scale is not None:
            return self.softmax_scale
        scaling = self.rope_scaling if self.multi_latent_attention and self.rope_scaling else {}
        return float(self.head_size**-0.5 * yarn_gain(scaling.get("factor", 1), scaling.get("mscale_all_dim", 0)) ** 2)

    @property
    def kv_projections(self) -> int:
        """The heads that `linear_qkv` has in each KV group beside its queries and gates."""
        return 0 if self.shares_kv else 1 if self.keys_as_values else 2

    @property
    def qkv_size(self) -> int:
        heads = self.num_attention_heads * (1 + self.attention_output_gate) + self.kv_projections * self.kv_heads
        return heads * self.head_size

    @property
    def rotary_channels(self) -> int:
        """Proportional RoPE pairs the channels of the whole head, and leaves its slowest pairs still."""
        is_whole = self.rope_scaling is not None and self.rope_scaling["rope_type"] == "proportional"
        return self._rotary_width if is_whole and self.rotary_percent else int(self._rotary_width * self.rotary_percent)

    @property
    def is_causal(self) -> bool:
        return self.mask is None if self.causal is None else self.causal

    @property
    def obstacle_to_trees(self) -> str | None:
        """The setting that keeps this layer from taking `segment_parents`, if there is one."""
        if self.rotary_channels and follows_length(self.rope_scaling):
            return "RoPE that changes with a sequence's length"
        return None if self.selector is None else "a selector, whose blocks count along the row"

    def build_mask(self) -> masks.Mask | None:
        """The layer's whole mask, or None when every query sees every key."""
        parts = [] if self.mask is None else [self.mask]
        left, right = self.window_size or (-1, -1)
        if self.is_causal:
            right = 0
        if (window := band(left, right)) is not None:
            if self.first_tokens:
                first = masks.prefix(self.first_tokens)
                window |= masks.causal() & first if self.is_causal else first
            parts.append(window)
        if self.chunk_size:
            parts.append((Chunked if self.chunk_by_document else RowChunks)(min(self.chunk_size, MAX_LENGTH)))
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


def choosing_groups(config: AttentionConfig) -> int:
    """Returns the number of choices that a selector makes for each token."""
    is_shared = config.selector is not None and config.selector.kind == "shared_indexer"
    return 1 if is_shared or config.multi_latent_attention else config.kv_heads
