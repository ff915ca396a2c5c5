"""`megattn train CONFIG [key=value ...]` trains a GPT."""

from __future__ import annotations

import argparse
import os
import re
import signal

from megattn.cli.arguments import add_config_arguments
from megattn.common.errors import InputError
from megattn.training.loader import load_config

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED", re.I)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    # This variable is read when torch loads. By default idle threads spin, which makes a step many times slower as soon
    # as a core is shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from megattn.training.loop import train  # imported late, so that a bad config is reported before torch loads
    from megattn.training.runtimes import start_runtime

    runtime = start_runtime(config)
    try:
        finished = train(runtime)
    except (MemoryError, RuntimeError) as error:  # torch and XLA signal "out of memory" only in the error's text
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise InputError(
            f"out of memory ({str(error).partition(chr(10))[0][:300]}): raise train.accumulation_steps, set "
            "model.recompute=true, or lower data.seq_length or the model's size"
        ) from None
    runtime.hosts.leave()
    return 0 if finished else 128 + signal.SIGTERM
