"""Prepares what a run takes from its origin. A resumed run takes it from its own checkpoint, and needs no origin."""

from __future__ import annotations

import contextlib
import zlib
from pathlib import Path
from typing import Any

from megattn.common.errors import InputError
from megattn.models.keys import differences, plain
from megattn.training.checkpoints import Checkpoints
from megattn.training.checkpoints.recipe import Recipe
from megattn.training.checkpoints.survey import START_ANEW
from megattn.training.data.files import checksum_of
from megattn.training.origins import tokenizer_files
from megattn.training.origins.base import Origin
from megattn.training.origins.saved import find_checkpoint
from megattn.training.runtimes.base import Runtime
from megattn.training.schema import RunConfig


class Start:
    """`config` is the one to load the data with. Its tokenizer may lie in a folder that lasts as long as `stack`."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints, stack: contextlib.ExitStack) -> None:
        self._runtime, self._checkpoints, self.lines = runtime, checkpoints, list[str]()
        self._inherited: dict[str, Any] | None = None
        self._published: dict[str, Any] = {}
        self._tokenizer: bytes | None = None
        config, saved = runtime.config, checkpoints.newest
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
        elif saved is None and (origin := runtime.origin) is not None:
            self._inherited, self._published = origin.keys, published_for(origin, config.data.tokenizer)
            self._tokenizer = packed_tokenizer(origin, config)
            self.lines = describe(origin, config, "Starting from")
            _ = origin.weights  # A missing shard must show before the data is tokenized, which may take hours.
        self.config = stack.enter_context(tokenizer_files.using(self._tokenizer, config))

    def keep_recipe(self) -> None:
        """Tells the checkpoints what to keep beside the tensors. Call this once the tokenizer is known to load."""
        config, tokenizer = self._runtime.config, self._tokenizer
        if tokenizer is None and tokenizer_files.has_files(config.data.tokenizer):
            tokenizer = self._runtime.hosts.from_first(lambda: tokenizer_files.pack(str(config.data.tokenizer)))
        checksum = None if tokenizer is None else zlib.crc32(tokenizer)
        recipe = Recipe(plain(config), self._inherited, self._published, checksum, self._sources)
        self._checkpoints.keep(recipe, tokenizer)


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


def packed_tokenizer(origin: Origin, config: RunConfig) -> bytes | None:
    """Returns the origin's own copy of the tokenizer, unless the user has named another."""
    return origin.packed_tokenizer() if config.data.tokenizer == origin.keys["data"]["tokenizer"] else None


def published_for(origin: Origin, tokenizer: str | None) -> dict[str, Any]:
    """Returns what the origin passes on. Its token ids mean nothing to another tokenizer."""
    is_same = tokenizer in (None, origin.keys["data"]["tokenizer"])
    dropped = () if is_same else ("token_ids", "generation_config")
    return {key: value for key, value in origin.published().items() if key not in dropped}


def describe(origin: Origin, config: RunConfig, verb: str) -> list[str]:
    """Returns lines that name the origin, and each of its settings that the user's keys change."""
    changes = differences(origin.config, config.model)
    for key in ("tokenizer", "add_special_tokens"):
        if (now := getattr(config.data, key)) != (then := origin.keys["data"][key]):
            changes[f"data.{key}"] = f"from {then} to {now}"
    remarks = [] if origin.remark is None else [origin.remark]
    if count := len(origin.new_indexers(config.model)):
        remarks.append(f"The indexers of {count} layers are new, and choose at random until they are trained")
    return [f"{verb} {origin.name}", *remarks, *(f"Changed {key} {change}" for key, change in changes.items())]
