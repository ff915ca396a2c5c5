"""`megattn eval RUN_DIR [key=value ...]` prints a checkpoint's validation loss."""

from __future__ import annotations

import argparse
import math
import statistics
import sys

from megattn.cli.arguments import add_model_arguments
from megattn.cli.running import on_the_device
from megattn.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "data.path=other.jsonl")


def run(arguments: argparse.Namespace) -> int:
    with on_the_device():
        from megattn.training.checkpoints.state import SPLIT_KEY, identity_of
        from megattn.training.data import load_data
        from megattn.training.data_schema import MAIN
        from megattn.training.origins.reuse import config_of, running
        from megattn.training.origins.start import describe
        from megattn.training.step import validation_losses

        with running(config_of(arguments.model, arguments.overrides)) as (runtime, config):
            origin = runtime.origin
            assert origin is not None
            then = origin.identity
            data = load_data(config, then.get(SPLIT_KEY, 1)) if then else load_data(config)
            if not data.validation:
                raise InputError(
                    f"no tokens are held out of data.path {config.data.path} with data.validation_fraction "
                    f"{config.data.validation_fraction}: raise that, or name a set in data.validation"
                )
            lines, now = describe(origin, runtime.config, "Evaluating"), identity_of(config, data)
            if any(now[key] != then.get(key, now[key]) for key in ("data.path", "data.validation_fraction")):
                lines.append("This is not the run's own validation data, so the run may have trained on some of it")
            if runtime.hosts.is_first:
                print(*lines, sep="\n", file=sys.stderr)
            losses = validation_losses(runtime.build_model(data.vocab_size), data, runtime)
            if not math.isfinite(loss := statistics.fmean(losses.values())):
                raise InputError(f"the validation loss of {origin.name} is {loss}: name an earlier checkpoint")
            if runtime.hosts.is_first:
                print(f"Validation loss {loss:.6f}")
                if list(losses) != [MAIN]:
                    print(*(f"  {name} {each:.6f}" for name, each in losses.items()), sep="\n")
    return 0
