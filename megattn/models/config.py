"""The settings of a model, which are the keys under `model`, and their plain form in checkpoints and exports."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from megattn.common.errors import suggest
from megattn.common.fields import Checked, Count, Name, Positive, Rate, Rule, hints
from megattn.common.imports import is_reference
from megattn.layers.config import AttentionConfig

_Layers = Annotated[int, Rule(lambda x: 1 <= x <= 4096, "an integer from 1 to 4096")]
KEEPS = ("keep_attention", "keep_outputs", "keep_qkv", "keep_ffn")  # what a recomputed block may keep
# These keys say where the weights come from and how a step is computed. All others say what the model computes.
NOT_ARCHITECTURE = (
    "init_from",
    "config_from",
    "layer_changes",
    "recompute",
    *KEEPS,
    "scan_layers",
    "backend",
    "tiling",
)
# A class of transformers has only these keys. A trial run fills in those of DESCRIBED, which then cannot change.
DESCRIBED = (
    *("num_layers", "vocab_size", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *(
        "multi_latent_attention",
        "qk_head_dim",
        "qk_pos_emb_head_dim",
        "v_head_dim",
        "learnable_sinks",
        "rotary_percent",
    ),
)
MASK_KEYS = ("window_size", "first_tokens", "chunk_size", "mask_mod")
SWAPPED = (*MASK_KEYS, "softmax_scale", "softcap", "attention_dropout", "score_mod", "selector", "backend", "tiling")
OF_A_CLASS = (
    *("init_from", "config_from", "transformers", "model_class", "lora", "recompute", "keep_attention"),
    *("attention", "layer_pattern", "layer_changes", *DESCRIBED, *SWAPPED),
)
_Class = Annotated[str, Rule(is_reference, "a class named as package.module:Class or path/to/file.py:Class")]


@dataclass(frozen=True)
class LoraConfig(Checked):
    rank: Count = 16
    alpha: Positive = 32.0  # An adapter's product is multiplied by alpha / rank.
    dropout: Rate = 0.0
    targets: tuple[Name, ...] = ()  # the ends of the names of linear layers; none is all of those in the blocks


@dataclass(frozen=True)
class ModelConfig(Checked):
    num_layers: _Layers
    attention: AttentionConfig  # its hidden_size is also the model's hidden size
    layer_pattern: tuple[dict[str, Any], ...] = ()  # overrides of `attention`, which the layers cycle through
    ffn_hidden_size: Count | None = None
    vocab_size: Count | None = None
    tie_embeddings: bool = False
    activation: Literal["silu", "gelu"] = "silu"  # the activation of the feed-forward gate
    post_norms: bool = False  # also normalise each sublayer's output before it joins the residual stream
    scale_embeddings: bool = False  # multiply the embeddings by the square root of hidden_size
    logit_softcap: Positive | None = None
    init_std: Positive = 0.02
    recompute: bool = False  # use activation checkpointing, one block at a time
    scan_layers: bool = False
    keep_attention: bool = False  # recomputation keeps attention's output and lse, and so runs its forward pass once
    init_from: Name | None = None  # a Hugging Face model, a run or a checkpoint, whose weights the run starts from
    keep_outputs: bool = False  # recomputation keeps what attention and the feed-forward layer return
    keep_qkv: bool = False  # recomputation keeps what attention's input projections return
    keep_ffn: bool = False  # recomputation keeps what the feed-forward layer's gate and up projections return
    layer_changes: dict[Any, Any] | None = None  # by layer number. They are at once made part of `layer_pattern`.
    transformers: dict[str, Any] | None = None  # a config.json. With it, transformers' class takes the GPT's place.
    model_class: _Class | None = None  # None is the causal language model of that config
    config_from: Name | None = None  # a Hugging Face model whose config.json gives `transformers`, without its weights
    lora: LoraConfig | None = None  # a mapping of its fields serves too

    def __post_init__(self) -> None:
        if isinstance(self.lora, dict):
            object.__setattr__(self, "lora", _read_lora(self.lora))
        super().__post_init__()
        if self.layer_changes is not None:
            self._take_in(self.layer_changes)
        _check_decoder(self.attention, "attention")
        for index, changes in enumerate(self.layer_pattern):
            try:
                layer = dataclasses.replace(self.attention, **changes)
            except ValueError as error:
                raise ValueError(f"layer_pattern.{index}.{error}") from None
            _check_decoder(layer, f"layer_pattern.{index}")
            if layer.hidden_size != self.hidden_size:
                raise ValueError(
                    f"layer_pattern.{index}.hidden_size is {layer.hidden_size}, "
                    f"but all layers share model.attention.hidden_size, {self.hidden_size}"
                )
        for key in KEEPS:
            if getattr(self, key) and not self.recompute:
                raise ValueError(f"{key} is true, but recompute is false, which keeps everything: change one of them")
        for key in ("scan_layers", *KEEPS[1:]) if self.transformers is not None else ():
            if getattr(self, key):
                raise ValueError(
                    f"{key} is for megattn's own GPT, and this is a class of transformers: set it to false"
                )
        if self.scan_layers:
            self._check_scan()

    def _take_in(self, by_number: dict[Any, Any]) -> None:
        pattern = self.layer_pattern or ({},)
        layers = [pattern[number % len(pattern)] for number in range(self.num_layers)]
        for key, changes in by_number.items():
            if not str(key).isdecimal() or int(key) >= self.num_layers or not isinstance(changes, dict | None):
                raise ValueError(
                    f"layer_changes.{key} is {changes!r}: give a layer from 0 to {self.num_layers - 1} a mapping of "
                    "keys of model.attention"
                )
            layers[int(key)] = layers[int(key)] | (changes or {})
            try:
                dataclasses.replace(self.attention, **layers[int(key)])
            except ValueError as error:
                raise ValueError(f"layer_changes.{key}.{error}") from None
        object.__setattr__(self, "layer_pattern", tuple(shortest_pattern(layers)))
        object.__setattr__(self, "layer_changes", None)

    def _check_scan(self) -> None:
        if self.num_layers % len(self.pattern()):
            raise ValueError(
                f"scan_layers needs whole rounds of layer_pattern, but its {len(self.pattern())} entries do not "
                f"divide num_layers {self.num_layers}"
            )
        drops = any(layer.attention_dropout or layer.output_dropout for layer in self.pattern())
        if self.recompute and (drops or (self.lora is not None and self.lora.dropout)):
            raise ValueError("scan_layers with recompute would draw each dropout mask twice: turn one of the three off")

    @property
    def hidden_size(self) -> int:
        return self.attention.hidden_size

    @property
    def ffn_size(self) -> int:
        return self.ffn_hidden_size or 128 * math.ceil(8 * self.hidden_size / 3 / 128)

    def pattern(self) -> list[AttentionConfig]:
        """Returns one attention config for each entry of `layer_pattern`, or just `attention` if there are none."""
        return [dataclasses.replace(self.attention, **changes) for changes in self.layer_pattern or ({},)]

    def layers(self) -> list[AttentionConfig]:
        pattern = self.pattern()
        return [pattern[index % len(pattern)] for index in range(self.num_layers)]

    def kinds(self) -> list[tuple[AttentionConfig, list[int]]]:
        """Returns each distinct attention config, with the numbers of the layers that have it."""
        layers = self.layers()
        firsts = [layers.index(layer) for layer in layers]
        return [(layers[first], [n for n, own in enumerate(firsts) if own == first]) for first in sorted(set(firsts))]


def _read_lora(keys: dict[str, Any]) -> LoraConfig:
    for key in sorted(map(str, keys.keys() - hints(LoraConfig).keys())):
        raise ValueError(f"lora.{key} is an unknown key; {suggest(key, list(hints(LoraConfig)))}")
    try:
        return LoraConfig(**keys)
    except ValueError as error:
        raise ValueError(f"lora.{error}") from None


def shortest_pattern(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the fewest entries that give these layers in whole rounds."""
    return next(layers[:n] for n in range(1, len(layers) + 1) if layers == layers[:n] * (len(layers) // n))


def _check_decoder(layer: AttentionConfig, key: str) -> None:
    if layer.shares_kv:
        raise ValueError(f"{key}.shares_kv is true, but the GPT's blocks share nothing: use model.transformers")
    if not layer.is_causal:
        raise ValueError(f"{key}.causal is false, which would show each token the one it must predict: remove it")


def plain(value: Any) -> Any:
    """Returns a config, or any part of one, as the dicts and lists that JSON holds."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "mask"]
        return {name: plain(getattr(value, name)) for name in names}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def architecture(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a model's or a layer's keys that say what it computes."""
    kept = {key: value for key, value in keys.items() if key not in NOT_ARCHITECTURE}
    if "attention" in kept:
        kept["attention"] = architecture(kept["attention"])
    if "layer_pattern" in kept:
        kept["layer_pattern"] = list(map(architecture, kept["layer_pattern"]))
    return kept


def model_config(keys: dict[str, Any]) -> ModelConfig:
    built: dict[str, Any] = keys | {"attention": AttentionConfig(**keys["attention"])}
    return ModelConfig(**built)


def loose_functions(keys: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each of a model's keys that names a function by the path of its file, with its value."""
    for layer in (keys["attention"], *keys.get("layer_pattern", ())):
        yield from ((key, layer[key]) for key in ("mask_mod", "score_mod") if ".py:" in str(layer.get(key)))


def differences(before: ModelConfig, after: ModelConfig) -> dict[str, str]:
    """Returns each key in which two architectures differ, with the words "from X to Y" for its first such layer.

    It goes through every field, so a field that is added later counts too. Two spellings of one model do not differ.
    """
    found: dict[str, str] = {}
    pairs = [("model", _flat(_model_values(before)), _flat(_model_values(after)))]
    for old, new in zip(before.layers(), after.layers(), strict=False):
        pairs.append(("model.attention", _layer_values(old), _layer_values(new)))
    for prefix, old_values, new_values in pairs:
        for key in old_values | new_values:
            if (now := new_values.get(key)) != (then := old_values.get(key)):
                found.setdefault(f"{prefix}.{key}", f"from {json.dumps(then)} to {json.dumps(now)}")
    return found


def _model_values(config: ModelConfig) -> dict[str, Any]:
    values = architecture(plain(config)) | {"ffn_hidden_size": config.ffn_size}
    return {key: value for key, value in values.items() if key not in ("attention", "layer_pattern", "init_std")}


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    inner = values.pop("transformers", None) or {}
    return values | {f"transformers.{key}": value for key, value in inner.items()}


def _layer_values(layer: AttentionConfig) -> dict[str, Any]:
    left = (layer.window_size or (-1, 0))[0]
    return architecture(plain(layer)) | {
        "num_query_groups": layer.kv_heads,
        "kv_channels": layer.head_size,
        "causal": layer.is_causal,
        "chunk_by_document": layer.chunk_by_document or not layer.chunk_size,
        "window_size": None if left < 0 else [left, 0],  # A GPT's layers are causal.
        "softmax_scale": float(f"{layer.scale:.12g}"),
        "add_qkv_bias": layer.add_qkv_bias or layer.add_bias_linear,
    }
