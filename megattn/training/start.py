"""Prepares what a command takes from a pretrained model. A resumed run takes it from its own checkpoint."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megattn.checkpoint import open_pretrained
from megattn.checkpoint.folder import START_ANEW
from megattn.checkpoint.pretrained import (
    Pretrained,
    has_tokenizer_files,
    pack_tokenizer,
    packed_tokenizer,
    published_for,
    using_tokenizer,
)
from megattn.checkpoint.saved_run import find_checkpoint
from megattn.checkpoint.series import Checkpoints
from megattn.checkpoint.storage import Recipe
from megattn.common.errors import InputError
from megattn.config.loader import draft_of
from megattn.config.schema import RunConfig
from megattn.data.files import checksum_of
from megattn.integrations.models import empty_model
from megattn.models.base import Model
from megattn.models.config import differences, plain
from megattn.training.frozen import open_teacher
from megattn.training.qk_clip import clipped_rows
from megattn.training.run_config import completed, load_config
from megattn.training.runtimes import start_runtime
from megattn.training.runtimes.base import Runtime


class Start:
    """`config` is the one to load the data with. Its tokenizer may lie in a folder that lasts as long as `stack`."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints, stack: contextlib.ExitStack) -> None:
        self._runtime, self._checkpoints, self.lines = runtime, checkpoints, list[str]()
        self._inherited: dict[str, Any] | None = None
        self._published: dict[str, Any] = {}
        self._tokenizer: bytes | None = None
        config, saved = runtime.config, checkpoints.newest
        model = checked_model(runtime)
        self._sources = runtime.hosts.from_first(lambda: _sources(config))
        if saved is not None and (recipe := saved.recipe) is not None:
            self._inherited, self._published = recipe.inherited, recipe.published
            if config.data.tokenizer == recipe.config["data"]["tokenizer"]:
                self._tokenizer = checkpoints.packed_tokenizer()
            then = recipe.sources or {}
            for key in (key for key, now in self._sources.items() if then.get(key, now) != now):
                change = f"{key} has changed since this run began"
                if saved.step == config.train.steps:
                    raise InputError(f"{change}, and the run is finished, so its model is the old one: {START_ANEW}")
                self.lines.append(f"{change}. The run goes on with what its checkpoint holds")
            self._sources |= then
        elif saved is None and (pretrained := runtime.pretrained) is not None:
            self._inherited, self._published = pretrained.keys, published_for(pretrained, config.data.tokenizer)
            self._tokenizer = packed_tokenizer(pretrained, config)
            self.lines = describe(pretrained, config, "Starting from")
            _ = pretrained.weights  # A missing shard must show before the data is tokenized, which may take hours.
            if config.model.transformers is not None or pretrained.config.lora is not None:
                pretrained.weights_for(model)
        self.config = stack.enter_context(using_tokenizer(self._tokenizer, config))
        if saved is None and config.teacher is not None:
            self.lines.append(
                f"Distilling from {open_teacher(config.teacher, 'train.teacher', self.config, runtime).name}"
            )

    def keep_recipe(self) -> None:
        """Tells the checkpoints what to keep beside the tensors. Call this once the tokenizer is known to load."""
        config, tokenizer = self._runtime.config, self._tokenizer
        if tokenizer is None and has_tokenizer_files(config.data.tokenizer):
            tokenizer = self._runtime.hosts.from_first(lambda: pack_tokenizer(str(config.data.tokenizer)))
        checksum = None if tokenizer is None else zlib.crc32(tokenizer)
        recipe = Recipe(plain(config), self._inherited, self._published, checksum, self._sources)
        self._checkpoints.keep(recipe, tokenizer)


def checked_model(runtime: Runtime) -> Model:
    """Returns the run's model without weights. It raises for whatever in the config that model cannot do."""
    settings, train = runtime.config.model, runtime.config.train
    runtime.check_model(settings)
    model = empty_model(settings, settings.vocab_size or 1)
    model.freeze(train.freeze)
    if train.qk_clip is not None:
        clipped_rows(model)
    if not model.has_routers and (
        weight := model.balancing_weight if train.balancing_weight is None else train.balancing_weight
    ):
        raise InputError(
            f"the balancing loss has the weight {weight}, but this model has no routers whose choices megattn can see: "
            "set train.balancing_weight=0"
        )
    return model


def _sources(config: RunConfig) -> dict[str, int]:
    """Returns the checksum of each local folder that a run takes its first weights or its tokenizer from."""
    found = {}
    for key, name in (("data.tokenizer", config.data.tokenizer), ("model.init_from", config.model.init_from)):
        if name is None or not (folder := Path(name).expanduser()).is_dir() or folder.resolve() == _output(config):
            continue
        with contextlib.suppress(InputError, OSError):  # A resumed run does not need it.
            if key == "model.init_from" and (checkpoint := find_checkpoint(name)) is not None:
                folder = Path(checkpoint[0].path)
            suffixes = (".json", ".jinja", ".model", ".txt", *[".safetensors"] * (key == "model.init_from"))
            if files := sorted(path for path in folder.iterdir() if path.suffix in suffixes):
                found[f"{key} {name}"] = checksum_of(files)
    return found


def _output(config: RunConfig) -> Path:
    return Path(config.output_dir).expanduser().resolve()


def describe(pretrained: Pretrained, config: RunConfig, verb: str) -> list[str]:
    """Returns lines that name the pretrained model, and each of its settings that the user's keys change."""
    changes = differences(pretrained.config, config.model)
    for key in ("tokenizer", "add_special_tokens"):
        if (now := getattr(config.data, key)) != (then := pretrained.keys["data"][key]):
            changes[f"data.{key}"] = f"from {then} to {now}"
    remarks = [] if pretrained.remark is None else [pretrained.remark]
    if count := len(pretrained.new_indexers(config.model)):
        remarks.append(f"The indexers of {count} layers are new, and choose at random until they are trained")
    if count := len(pretrained.pooled(config.model)):
        remarks.append(
            f"The KV heads of {count} layers are means of the old ones, which needs training to recover from"
        )
    return [f"{verb} {pretrained.name}", *remarks, *(f"Changed {key} {change}" for key, change in changes.items())]


def is_config_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).expanduser().is_file()


def config_of(name: str, overrides: Sequence[str]) -> RunConfig:
    """Returns the run's own config without its device and mesh, with its checkpoint as `model.init_from`.

    A config file stands for the model with which its run would start.
    """
    if is_config_file(name):
        if (config := load_config(name, overrides)).model.init_from is None:
            raise InputError(f"{name} has no model.init_from, and so no weights: name its run's output_dir")
        return config
    pretrained = open_pretrained(name)
    keys = {key: value for key, value in pretrained.other_keys().items() if key not in ("device", "mesh")}
    config = completed(draft_of(keys | {"model": {"init_from": pretrained.name}}, overrides, name))
    if config.model.init_from != pretrained.name:
        raise InputError(
            f"model.init_from is {config.model.init_from}, but the model to use is {name}: remove that key"
        )
    return config


@contextlib.contextmanager
def running(config: RunConfig) -> Iterator[tuple[Runtime, RunConfig]]:
    """Yields the runtime, and the config to load the data and the tokenizer with."""
    runtime = start_runtime(config)
    assert runtime.pretrained is not None
    runtime.check_model(config.model)
    _ = runtime.pretrained.weights  # They are opened before the data is tokenized, which may take hours.
    with using_tokenizer(packed_tokenizer(runtime.pretrained, config), runtime.config) as local:
        yield runtime, local
    runtime.hosts.leave()
