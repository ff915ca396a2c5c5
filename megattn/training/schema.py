"""Every key of a training config, with its type, range and default."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from megattn._fields import Checked, Count, Name, Natural, NonNegative, Positive, Rate, Rule, Share
from megattn.config import AttentionConfig
from megattn.masks._base import MAX_LENGTH

FORMAT_VERSION = 1
_Length = Annotated[int, Rule(lambda x: 1 <= x <= MAX_LENGTH, f"an integer from 1 to {MAX_LENGTH}")]
_Paths = Annotated[tuple[Name, ...], Rule(bool, "a non-empty list of them")]


@dataclass(frozen=True)
class ModelConfig(Checked):
    num_layers: Count
    attention: AttentionConfig  # its hidden_size is the model's
    layer_pattern: tuple[dict[str, Any], ...] = ()  # changes to `attention`, which the layers take in turn
    ffn_hidden_size: Count | None = None
    vocab_size: Count | None = None
    tie_embeddings: bool = False
    init_std: Positive = 0.02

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

    @property
    def hidden_size(self) -> int:
        return self.attention.hidden_size

    def layers(self) -> list[AttentionConfig]:
        pattern = [dataclasses.replace(self.attention, **changes) for changes in self.layer_pattern or ({},)]
        return [pattern[index % len(pattern)] for index in range(self.num_layers)]


def _check_decoder(layer: AttentionConfig, key: str) -> None:
    if not layer.is_causal:
        raise ValueError(f"{key}.causal is false, which would show each token the one it must predict: remove it")


@dataclass(frozen=True)
class DataConfig(Checked):
    path: Name | _Paths | None = None  # None is Python's standard library
    text_key: Name = "text"
    tokenizer: Name = "bytes"
    seq_length: _Length = 1024
    validation_fraction: Rate = 0.02

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()


@dataclass(frozen=True)
class TrainConfig(Checked):
    steps: Count = 1000
    batch_size: Count = 8  # rows in one optimiser step, over all devices
    accumulation_steps: Count = 1  # the batch is computed in this many parts
    precision: Literal["float32", "bfloat16"] = "float32"
    lr: Positive = 3e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Natural = 0
    final_lr_fraction: Share = 0.1
    betas: tuple[Rate, Rate] = (0.9, 0.95)
    weight_decay: NonNegative = 0.1
    clip_grad: Positive | None = 1.0
    eval_every: Count = 100
    eval_batches: Count = 8


@dataclass(frozen=True)
class SampleConfig(Checked):
    prompt: str = ""
    tokens: Natural = 128
    temperature: NonNegative = 0.8


@dataclass(frozen=True)
class MeshConfig(Checked):
    data: Count | None = None  # None takes the devices that the other axes leave
    fsdp: Count = 1
    tensor: Count = 1
    context: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.context > 1:
            raise ValueError(f"context is {self.context}, but context parallelism is not supported yet: set it to 1")

    @property
    def size(self) -> int:
        """The fewest devices that this mesh needs."""
        return (self.data or 1) * self.fsdp * self.tensor * self.context


@dataclass(frozen=True)
class RunConfig(Checked):
    model: ModelConfig
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    seed: Natural = 0
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] = "auto"
    output_dir: Name = "runs/default"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_batch()
        tensor = self.mesh.tensor
        for layer in self.model.layers():
            if layer.num_attention_heads % tensor or (layer.kv_heads % tensor and tensor % layer.kv_heads):
                raise ValueError(
                    f"mesh.tensor {tensor} must divide num_attention_heads {layer.num_attention_heads}, "
                    f"and divide or be a multiple of num_query_groups {layer.kv_heads}"
                )

    def _check_batch(self) -> None:
        data, fsdp, parts = self.mesh.data or 1, self.mesh.fsdp, self.train.accumulation_steps
        if self.train.batch_size % (data * fsdp * parts):
            raise ValueError(
                f"train.batch_size {self.train.batch_size} must be a multiple of {data * fsdp * parts}, which is "
                f"mesh.data {data} x mesh.fsdp {fsdp} x train.accumulation_steps {parts}"
            )
