"""`megattn eval RUN_DIR [key=value ...]` prints a checkpoint's validation loss."""

from __future__ import annotations

import argparse
import math
import statistics
import sys

from megattn.cli.common import add_model_arguments, on_the_device
from megattn.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "data.path=other.jsonl")


def run(arguments: argparse.Namespace) -> int:
    with on_the_device():
        from megattn.checkpoint.state import identity_of, versions_in
        from megattn.config.schema import MAIN, READING_VERSION
        from megattn.data.load import load_data
        from megattn.training.overview import data_lines
        from megattn.training.start import config_of, describe, running
        from megattn.training.step import evaluate, rows_measured

        with running(config_of(arguments.model, arguments.overrides)) as (runtime, config):
            pretrained = runtime.pretrained
            assert pretrained is not None
            then = pretrained.identity
            keys = {each.partition("=")[0] for each in arguments.overrides}
            names_files = any(key.startswith(("data.path", "data.mix", "data.validation.")) for key in keys)
            split, reading = versions_in(then) if then else (None, READING_VERSION)
            data = load_data(config, split, READING_VERSION if names_files else reading)
            if not data.validation:
                raise InputError(
                    f"no tokens are held out of data.path {config.data.path} with data.validation_fraction "
                    f"{config.data.validation_fraction}: raise that, or name a set in data.validation"
                )
            lines, now = describe(pretrained, runtime.config, "Evaluating"), identity_of(config, data)
            own_keys = ["data.path", "data.validation_fraction", *(key for key in now if "of the tokens" in key)]
            if any(now[key] != then.get(key, now[key]) for key in own_keys):
                lines.append("This is not the run's own validation data, so the run may have trained on some of it")
            lines, counts = [*lines, *data_lines(data, config)], {}
            for name, rows in data.validation.items():
                # The run's own sets are measured as it measured them, and those that the command names are whole.
                own = f"{data.sets[name].key}." if data.sets[name].key != "data" else "data.path."
                is_limited = "train.eval_batches" in keys or (then and not any(f"{x}.".startswith(own) for x in keys))
                counts[name] = count = rows_measured(rows, runtime, None if is_limited else rows.per_epoch)
                done, total = rows.count_targets(0, count), rows.count_targets(0, rows.per_epoch)
                lines.append(
                    f"Measuring all {total:,} targets of {name}"
                    if done == total
                    else f"Measuring {done:,} of the {total:,} targets of {name}. For all of them, set "
                    f"train.eval_batches={-(-rows.per_epoch // config.train.batch_size)}"
                )
            if runtime.hosts.is_first:
                print(*lines, sep="\n", file=sys.stderr)
            model = runtime.build_model(data.vocab_size)
            losses = {name: evaluate(model, rows, runtime, counts[name]) for name, rows in data.validation.items()}
            if not math.isfinite(loss := statistics.fmean(losses.values())):
                raise InputError(f"the validation loss of {pretrained.name} is {loss}: name an earlier checkpoint")
            if runtime.hosts.is_first:
                print(f"Validation loss {loss:.6f}")
                if list(losses) != [MAIN]:
                    print(*(f"  {name} {each:.6f}" for name, each in losses.items()), sep="\n")
    return 0
