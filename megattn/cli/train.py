"""`megattn train CONFIG [key=value ...]` trains a GPT."""

from __future__ import annotations

import argparse

from megattn.cli.common import add_config_arguments, on_the_device
from megattn.training.run_config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with on_the_device():
        config = load_config(arguments.config, arguments.overrides, may_resume=True)
        from megattn.training.loop import train  # imported late, so that a bad config is reported before torch loads
        from megattn.training.runtimes import start_runtime

        runtime = start_runtime(config)
        stopped_by = train(runtime)
    runtime.hosts.leave()
    return stopped_by and 128 + stopped_by
