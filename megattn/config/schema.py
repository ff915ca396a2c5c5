"""Defines the keys of a training config, with their types, ranges and defaults."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from megattn.common.errors import InputError
from megattn.common.fields import Checked, Count, Name, Natural, NonNegative, Positive, Rate, Share
from megattn.config.data import DataConfig
from megattn.core.split import ChunkSize
from megattn.hardware.compiler_flags import check_flags
from megattn.models.config import ModelConfig

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainConfig(Checked):
    steps: Count = 1000
    batch_size: Count = 8  # rows in one optimiser step, over all devices
    accumulation_steps: Count = 1  # the batch is computed in this many microbatches
    precision: Literal["float32", "bfloat16"] = "float32"
    lr: Positive = 3e-4
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Natural = 0
    final_lr_fraction: Share = 0.1
    betas: tuple[Rate, Rate] = (0.9, 0.95)
    weight_decay: NonNegative = 0.1
    clip_grad: Positive | None = 1.0
    eval_every: Count = 100
    eval_batches: Count = 8
    checkpoint_every: Count | None = None  # None saves on SIGTERM only
    checkpoint_dir: Name | None = None  # a folder or an fsspec URL; None is output_dir/checkpoints
    keep_checkpoints: Count = 2
    balance_rows: bool = False  # order a step's rows so that devices wait less for each other
    decay_steps: Count | None = None  # the last steps, over which `wsd` decays; None is a fifth of those after warm-up
    peak_tflops: Positive | None = None  # of one device, for MFU; None takes a TPU's from the table of chips
    tensorboard: bool = False
    wandb_project: Name | None = None
    save_in_background: bool = True  # costs host memory for a copy of the host's shards
    profile_steps: tuple[Count, Count] | None = None  # the first and the last step of a profiler's trace
    compile: bool = False  # torch.compile each block; torch_xla always compiles the whole step
    bfloat16_residual: bool = False  # the hidden states between the sublayers are bfloat16, and not float32
    loss_chunks: Count = 1  # the logits and their loss are computed for this many parts of each row in turn
    compiler_flags: dict[str, Any] | None = None  # for libtpu; a value of None removes one of the chip's own
    dpo_beta: Positive = 0.1  # multiplies DPO's margin
    distill: Share = 0.0  # the share of the loss that is the KL divergence from a teacher
    teacher: Name | None = None  # None is model.init_from, without this config's changes
    distill_temperature: Positive = 1.0
    freeze: tuple[Name, ...] = ()  # patterns of the weights that are not trained; one that starts with ! thaws again
    optimizer: Literal["adamw", "muon"] = "adamw"  # Muon takes the blocks' matrices, and leaves the rest to AdamW.
    balancing_weight: NonNegative | None = None  # of the experts' balancing loss; None follows the model's config
    log_max_logits: bool = False  # logs each head's greatest logit
    qk_clip: Positive | None = None  # After a step, a head whose greatest logit was above this is scaled down to it.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self.compiler_flags or {})
        if self.bfloat16_residual and self.precision != "bfloat16":
            raise ValueError(f"bfloat16_residual is true, but train.precision is {self.precision}: change one of them")
        if self.profile_steps is not None and not self.profile_steps[0] <= self.profile_steps[1] <= self.steps:
            raise ValueError(
                f"profile_steps is {list(self.profile_steps)}: name a first and a last step, in that order and up to "
                f"train.steps {self.steps}"
            )
        if self.decay_steps is not None and self.schedule != "wsd":
            raise ValueError(
                f"decay_steps is {self.decay_steps}, but train.schedule {self.schedule} has no stable phase: "
                "set train.schedule=wsd, or train.decay_steps=null"
            )
        if self.decay_steps is not None and max(self.warmup_steps, 1) + self.decay_steps > self.steps:
            raise ValueError(
                f"decay_steps {self.decay_steps} does not fit into train.steps {self.steps} after the peak at step "
                f"{max(self.warmup_steps, 1)}: lower it or train.warmup_steps"
            )

    @property
    def needs_max_logits(self) -> bool:
        return self.log_max_logits or self.qk_clip is not None

    @property
    def microbatch_size(self) -> int:
        """The number of rows in one accumulation step, over all devices."""
        return self.batch_size // self.accumulation_steps


@dataclass(frozen=True)
class SampleConfig(Checked):
    prompt: str = ""
    tokens: Natural = 128
    temperature: NonNegative = 0.8
    chat: bool | None = None  # the prompt is a user's message; None says so if the run trains on conversations


@dataclass(frozen=True)
class MeshConfig(Checked):
    data: Count | None = None  # None gives this axis all the devices that the other axes leave
    fsdp: Count = 1
    tensor: Count = 1
    context: Count = 1
    context_strategy: Literal["all_gather", "ring", "ulysses"] = "all_gather"
    sequence_parallel: bool = False  # the tensor axis also splits the tokens between the projections
    slices: Count = 1  # the number of slices in a TPU multi-slice job; the data axis spans them
    context_chunk_size: ChunkSize | None = None  # None gives each context shard two chunks of a row

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is not None and self.data % self.slices:
            raise ValueError(f"slices {self.slices} must divide mesh.data {self.data}, the only axis that spans slices")
        if self.context_chunk_size is not None and self.context_strategy == "ulysses":
            raise ValueError(
                f"context_chunk_size is {self.context_chunk_size}, but with mesh.context_strategy ulysses every chip "
                "attends over whole rows: set it to null"
            )

    def __str__(self) -> str:
        return " ".join(f"{axis}={self.shape[axis]}" for axis in ("data", "fsdp", "tensor", "context"))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis. An unset `data` axis gets its smallest possible size.

        The axes that communicate most come last, where the devices are closest together.
        """
        return {"data": self.data or self.slices, "fsdp": self.fsdp, "context": self.context, "tensor": self.tensor}

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())

    @property
    def reorders_tokens(self) -> bool:
        """Whether the context shards hold their tokens in balanced order. Ulysses would only have to undo that."""
        return self.context > 1 and self.context_strategy != "ulysses"

    @property
    def row_shards(self) -> int:
        """The number of shards into which the mesh splits a batch's rows."""
        return self.shape["data"] * self.fsdp


@dataclass(frozen=True)
class RunConfig(Checked):
    model: ModelConfig
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    seed: Natural = 0
    device: Literal["auto", "cpu", "cuda", "mps", "xla", "tpu"] = "auto"
    output_dir: Name = "runs/default"

    def __post_init__(self) -> None:
        super().__post_init__()
        if "://" in self.output_dir:
            raise ValueError(f"output_dir {self.output_dir} must be a local folder: a URL goes in train.checkpoint_dir")
        self._check_batch()
        self._check_length()
        self._check_heads()
        self._check_tokenizer()
        self._check_objective()

    @property
    def teacher(self) -> str | None:
        return (self.train.teacher or self.model.init_from) if self.train.distill else None

    @property
    def reorders_tokens(self) -> bool:
        """Whether the whole model keeps its tokens in balanced order. A class of transformers cannot."""
        return self.mesh.reorders_tokens and self.model.transformers is None

    def on_devices(self, count: int, what: str) -> RunConfig:
        """Returns this config with `mesh.data` filled in for `count` devices. `what` names the devices in errors."""
        mesh = self.mesh
        data = mesh.data or max(count // mesh.size, 1) * mesh.slices
        if (size := data * mesh.fsdp * mesh.tensor * mesh.context) != count:
            raise InputError(
                f"mesh.data {data} x mesh.fsdp {mesh.fsdp} x mesh.tensor {mesh.tensor} x mesh.context {mesh.context} "
                f"is {size}, but must equal the {count} {what}: change an axis, or set mesh.data=null"
            )
        try:
            return dataclasses.replace(self, mesh=dataclasses.replace(mesh, data=data))
        except ValueError as error:
            raise InputError(str(error)) from None

    def _check_batch(self) -> None:
        data, fsdp, parts = self.mesh.shape["data"], self.mesh.fsdp, self.train.accumulation_steps
        if self.train.batch_size % (data * fsdp * parts):
            raise ValueError(
                f"train.batch_size {self.train.batch_size} must be a multiple of {data * fsdp * parts}, which is "
                f"mesh.data {data} x mesh.fsdp {fsdp} x train.accumulation_steps {parts}"
            )

    def _check_length(self) -> None:
        length, context, size = self.data.seq_length, self.mesh.context, self.mesh.context_chunk_size
        if size is not None and context > 1 and length % (2 * context * size):
            raise ValueError(
                f"mesh.context_chunk_size {size} needs a data.seq_length that is a multiple of {2 * context * size}, "
                f"two chunks for each of mesh.context {context}, but that is {length}: lower it, or set it to null"
            )
        if (chunks := self.train.loss_chunks) > 1 and length % (chunks * context):
            raise ValueError(
                f"train.loss_chunks {chunks} x mesh.context {context} must divide data.seq_length {length}: "
                "change train.loss_chunks"
            )

    def _check_heads(self) -> None:
        tensor, context = self.mesh.tensor, self.mesh.context
        for layer in self.model.pattern():
            if layer.num_attention_heads % tensor or (layer.kv_heads % tensor and tensor % layer.kv_heads):
                raise ValueError(
                    f"mesh.tensor {tensor} must divide num_attention_heads {layer.num_attention_heads}, "
                    f"and divide or be a multiple of num_query_groups {layer.kv_heads}"
                )
            if layer.selector is not None and context > 1 and self.mesh.context_strategy != "all_gather":
                raise ValueError(
                    f"mesh.context_strategy {self.mesh.context_strategy} does not work with a selector: use all_gather"
                )
            if self.mesh.context_strategy == "ulysses" and layer.num_attention_heads % (tensor * context):
                raise ValueError(
                    f"mesh.context_strategy ulysses needs mesh.tensor {tensor} x mesh.context {context} to divide "
                    f"num_attention_heads {layer.num_attention_heads}: use ring or all_gather"
                )

    def _check_objective(self) -> None:
        train = self.train
        for key in ("teacher", "distill_temperature") * (not train.distill):
            if getattr(train, key) != getattr(TrainConfig, key):
                raise ValueError(f"train.{key} is {getattr(train, key)}, but train.distill is 0: set that to 1")
        if train.distill and self.teacher is None:
            raise ValueError(f"train.distill is {train.distill}, which needs train.teacher or model.init_from: set one")
        if train.distill and self.data.has_preferences:
            raise ValueError(f"train.distill is {train.distill}, but data.chosen_key makes this DPO: set it to 0")
        if self.model.lora is not None and self.model.init_from is None:
            raise ValueError("model.lora adapts a pretrained model: set model.init_from, or model.lora=null")
        if not self.data.has_preferences:
            if self.train.dpo_beta != TrainConfig.dpo_beta:
                raise ValueError(f"train.dpo_beta is {self.train.dpo_beta}, but DPO needs data.chosen_key: set that")
        elif what := next(filter(None, (layer.obstacle_to_trees for layer in self.model.pattern())), None):
            raise ValueError(f"DPO shares each prompt, which does not work with {what}: remove that from the model")

    def _check_tokenizer(self) -> None:
        separator, vocab_size = self.data.separator, self.model.vocab_size
        if self.data.tokenizer is not None:
            if separator is not None:
                raise ValueError(
                    f"data.separator is {separator}, but data.tokenizer {self.data.tokenizer} has its own: "
                    "set one of them to null"
                )
        elif separator is None or vocab_size is None or separator >= vocab_size:
            raise ValueError(
                f"data.tokenizer is null, so data.separator ({separator}) must be the end-of-document token, "
                f"below model.vocab_size ({vocab_size})"
            )
        elif self.sample.tokens:
            raise ValueError(f"sample.tokens is {self.sample.tokens}, but data.tokenizer is null: set sample.tokens=0")
