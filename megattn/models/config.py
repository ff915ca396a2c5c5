"""The settings of the GPT, which are the keys under `model` in a training config."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from megattn.common.fields import Checked, Count, Name, Positive, Rule
from megattn.layers.config import AttentionConfig

_Layers = Annotated[int, Rule(lambda x: 1 <= x <= 4096, "an integer from 1 to 4096")]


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

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if self.keep_attention and not self.recompute:
            raise ValueError(
                "keep_attention is true, but recompute is false, which keeps everything: change one of them"
            )
        if self.keep_outputs and not (self.recompute and self.scan_layers):
            raise ValueError("keep_outputs needs recompute and scan_layers: set both to true, or set it to false")
        if self.scan_layers:
            self._check_scan()

    def _check_scan(self) -> None:
        if self.num_layers % len(self.pattern()):
            raise ValueError(
                f"scan_layers needs whole rounds of layer_pattern, but its {len(self.pattern())} entries do not "
                f"divide num_layers {self.num_layers}"
            )
        if self.recompute and any(layer.attention_dropout or layer.output_dropout for layer in self.pattern()):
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


def _check_decoder(layer: AttentionConfig, key: str) -> None:
    if not layer.is_causal:
        raise ValueError(f"{key}.causal is false, which would show each token the one it must predict: remove it")
