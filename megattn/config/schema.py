"""Defines every key of a training config, with its type, range and default."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from megattn.common.errors import InputError, suggest
from megattn.common.fields import Checked, Count, Name, Natural, NonNegative, Positive, Rate, Rule, Share
from megattn.core.split import ChunkSize
from megattn.hardware.compiler_flags import check_flags
from megattn.masks.base import MAX_LENGTH
from megattn.models.config import ModelConfig

MAIN = "held_out"  # the name of the set that `data.path` gives, under which its validation loss is logged
_Length = Annotated[int, Rule(lambda x: 1 <= x <= MAX_LENGTH, f"an integer from 1 to {MAX_LENGTH}")]
_Names = Annotated[tuple[Name, ...], Rule(bool, "a non-empty list of them")]
_COLUMN_KEYS = ("text_key", "messages_key", "prompt_key", "completion_key")
_SET_KEYS = ("split", "subset", "control_tokens", "ignore_columns")
READING_VERSION = 2  # A checkpoint records it. It must rise if the same files ever give other tokens.
_SET_NAME = re.compile(r"[\w-]+")
FORMAT_VERSION = 1


@dataclass(frozen=True)
class DataSet(Checked):
    """One corpus: where its files are, and which of their columns hold the documents."""

    path: Name | _Names | None = None
    text_key: Name = "text"
    messages_key: Name | None = None
    prompt_key: Name | _Names | None = None
    completion_key: Name | None = None
    weight: Positive = 1.0
    split: Name | None = None
    subset: Name | None = None
    control_tokens: bool = False
    ignore_columns: tuple[Name, ...] = ()
    reading: int = READING_VERSION  # This is no key. A resumed run keeps the version that it began with.

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.prompt_key is None) != (self.completion_key is None):
            raise ValueError(
                f"prompt_key is {self.prompt_key!r} and completion_key is {self.completion_key!r}: set both, or neither"
            )
        given = [key for key in _COLUMN_KEYS[:3] if getattr(self, key) != getattr(DataSet, key)]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both say what a document is: remove one")
        if self.path is None and (self.split or self.subset):
            raise ValueError(f"{'split' if self.split else 'subset'} is set, but no path is: name the data set")
        if self.has_conversations and self.path is None:
            raise ValueError(f"{given[0]} is set, but no path is: name the files that hold the conversations")

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def has_conversations(self) -> bool:
        """Whether the documents are conversations or prompt-completion pairs."""
        return self.messages_key is not None or self.prompt_key is not None

    @property
    def has_control_tokens(self) -> bool:
        """Whether the characters of a control token in a text stand for that token."""
        return self.control_tokens or self.reading == 1

    @property
    def columns(self) -> dict[str, str]:
        """The columns that every record must have, each with the key that names it."""
        if self.messages_key is not None:
            return {self.messages_key: "messages_key"}
        if self.completion_key is not None:
            return dict.fromkeys(_as_tuple(self.prompt_key), "prompt_key") | {self.completion_key: "completion_key"}
        return {self.text_key: "text_key"}


@dataclass(frozen=True)
class DataConfig(Checked):
    path: Name | _Names | None = None  # None trains on `mix`, or else on Python's standard library
    text_key: Name = "text"
    tokenizer: Name | None = "bytes"  # None is allowed only with Megatron data, which is already tokenized
    separator: Natural | None = None  # the end-of-document token, needed only when there is no tokenizer
    seq_length: _Length = 1024
    validation_fraction: Rate = 0.02
    add_special_tokens: bool = False  # a document starts as transformers encodes it, and not with a separator
    messages_key: Name | None = None
    prompt_key: Name | _Names | None = None  # several columns are joined by blank lines
    completion_key: Name | None = None
    mix: dict[str, Any] | None = None  # data sets by name, each with a weight
    validation: dict[str, Any] | None = None  # data sets by name
    cache_dir: Name | None = None  # a folder or an fsspec URL for the tokens; None is the user's cache folder
    split: Name | None = None  # of a data set that has several; None is train
    subset: Name | None = None  # what `datasets` calls a configuration
    control_tokens: bool = False  # The texts are rendered already, so a control token's characters stand for it.
    ignore_columns: tuple[Name, ...] = ()  # that would otherwise be used or refused, such as system
    cache_size_gb: Positive = 100.0  # of the tokens that no run is using

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_mixed and self.path is not None:
            raise ValueError(f"path is {self.path}, but data.mix also names the training data: set data.path=null")
        if self.is_mixed and (self.split or self.subset):
            raise ValueError(f"{'split' if self.split else 'subset'} is for data.path: give it to a set of data.mix")
        if both := sorted(self.training_sets().keys() & self.validation_sets().keys()):
            raise ValueError(f"validation.{both[0]} has the name of a training set's held-out part: rename it")

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def is_mixed(self) -> bool:
        return any(entry is not None for entry in (self.mix or {}).values())

    @property
    def has_conversations(self) -> bool:
        """Whether any of the training data is conversations or prompt-completion pairs."""
        return any(each.has_conversations for each in self.training_sets().values())

    def training_sets(self) -> dict[str, DataSet]:
        if self.is_mixed:
            return self._sets("mix", ("path", "weight", *_COLUMN_KEYS, *_SET_KEYS))
        return {MAIN: DataSet(self.path, **self._values(*_COLUMN_KEYS, *_SET_KEYS))}

    def validation_sets(self) -> dict[str, DataSet]:
        return self._sets("validation", ("path", *_COLUMN_KEYS, *_SET_KEYS))

    def _values(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def _sets(self, section: str, keys: tuple[str, ...]) -> dict[str, DataSet]:
        """Returns the sets in the order of their names, so that their order in the config makes no difference."""
        sets = {}
        for name, entry in (getattr(self, section) or {}).items():
            if not isinstance(name, str) or not _SET_NAME.fullmatch(name) or name in keys[: -len(_SET_KEYS)]:
                raise ValueError(
                    f"{section} has an entry called {name!r}: give each set a name of letters, digits, _ and -, "
                    f"as in data.{section}.books.path=books/"
                )
            if entry is None:  # This is how a config removes a set of the config that it extends.
                continue
            entry = entry if isinstance(entry, dict) else {"path": entry}
            if unknown := [key for key in entry if key not in keys]:
                raise ValueError(f"{section}.{name}.{unknown[0]} is an unknown key; {suggest(str(unknown[0]), keys)}")
            for key in ("path", "weight"):
                if key in keys and entry.get(key) is None:
                    raise ValueError(f"{section}.{name}.{key} is required: set it")
            try:
                inherited = self._values(*(() if entry.keys() & _COLUMN_KEYS else _COLUMN_KEYS), *_SET_KEYS[2:])
                sets[name] = DataSet(**inherited | entry)
            except ValueError as error:
                raise ValueError(f"{section}.{name}.{error}") from None
        return dict(sorted(sets.items()))


def _as_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()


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
