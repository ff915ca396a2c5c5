"""Sets a finished model up for use without training, on whatever device is present."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from megattn.common.errors import InputError
from megattn.training.loader import config_from
from megattn.training.origins import open_origin, tokenizer_files
from megattn.training.origins.start import packed_tokenizer
from megattn.training.runtimes import start_runtime
from megattn.training.runtimes.base import Runtime
from megattn.training.schema import RunConfig


def config_of(name: str, overrides: Sequence[str]) -> RunConfig:
    """Returns the run's own config without its device and mesh, with its checkpoint as `model.init_from`."""
    origin = open_origin(name)
    keys = {key: value for key, value in origin.other_keys().items() if key not in ("device", "mesh")}
    config = config_from(keys | {"model": {"init_from": origin.name}}, overrides, name)
    if config.model.init_from != origin.name:
        raise InputError(
            f"model.init_from is {config.model.init_from}, but the model to use is {name}: remove that key"
        )
    return config


@contextlib.contextmanager
def running(config: RunConfig) -> Iterator[tuple[Runtime, RunConfig]]:
    """Yields the runtime, and the config to load the data and the tokenizer with."""
    runtime = start_runtime(config)
    assert runtime.origin is not None
    _ = runtime.origin.weights  # They are opened before the data is tokenized, which may take hours.
    with tokenizer_files.using(packed_tokenizer(runtime.origin, config), runtime.config) as local:
        yield runtime, local
    runtime.hosts.leave()
