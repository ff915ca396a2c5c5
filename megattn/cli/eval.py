"""`megattn eval RUN_DIR [key=value ...]` prints a checkpoint's validation loss, and may compare it with its origin."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from megattn.cli.common import add_model_arguments, make_room, on_the_device
from megattn.common.errors import InputError
from megattn.masks.base import MAX_LENGTH
from megattn.models.config import differences

if TYPE_CHECKING:
    from megattn.config.schema import RunConfig
    from megattn.data.load import Data
    from megattn.models.base import Model
    from megattn.training.runtimes.base import Runtime

_HAYSTACKS = 4  # rows for each length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "data.path=other.jsonl")
    add = parser.add_argument
    add("--report", type=Path, metavar="PNG", help="also measure the loss by position, retrieval, speed and the cache")
    add(
        "--origin", metavar="MODEL", help="what the report compares with (default: the model that the run started from)"
    )
    add("--length", type=int, metavar="N", help="the report's longest row (default: data.seq_length)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.report is None and (arguments.origin or arguments.length is not None):
        raise InputError("--origin and --length are for the report: add --report FILE.png")
    if arguments.report is not None:
        if arguments.report.suffix.lower() != ".png":
            raise InputError(f"--report must name a .png file, got {arguments.report}")
        make_room(arguments.report)
    with on_the_device():
        from megattn.checkpoint.state import identity_of, versions_in
        from megattn.config.data import MAIN, READING_VERSION
        from megattn.data.load import load_data
        from megattn.training.frozen import objective_for_evaluation
        from megattn.training.overview import data_lines
        from megattn.training.start import config_of, describe, is_config_file, running
        from megattn.training.step import evaluate, rows_measured

        with running(config_of(arguments.model, arguments.overrides)) as (runtime, config):
            pretrained = runtime.pretrained
            assert pretrained is not None
            then = pretrained.identity
            is_a_run = then or is_config_file(arguments.model)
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
                is_limited = "train.eval_batches" in keys or (
                    is_a_run and not any(f"{x}.".startswith(own) for x in keys)
                )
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
            report = arguments.report and _prepare_report(arguments, data, runtime, config)
            model = runtime.build_model(data.vocab_size)
            objective = objective_for_evaluation(model, runtime, config)
            means = {name: evaluate(model, rows, objective, counts[name]) for name, rows in data.validation.items()}
            losses = {name: each.pop("loss") for name, each in means.items()}
            if not math.isfinite(loss := statistics.fmean(losses.values())):
                raise InputError(f"the validation loss of {pretrained.name} is {loss}: name an earlier checkpoint")
            if runtime.hosts.is_first:
                print(f"Validation loss {loss:.6f}")
                for key in next(iter(means.values())):
                    print(f"Validation {key} {statistics.fmean(each[key] for each in means.values()):.6f}")
                if list(losses) != [MAIN]:
                    print(*(f"  {name} {each:.6f}" for name, each in losses.items()), sep="\n")
            del objective
            if report:
                report(model, next(iter(counts.values())))
    return 0


def _prepare_report(
    arguments: argparse.Namespace, data: Data, runtime: Runtime, config: RunConfig
) -> Callable[[Model, int], None]:
    """Checks all that the report needs. It measures the first validation set."""
    from megattn.data.retrieval import haystacks
    from megattn.training import long_context
    from megattn.training.frozen import open_teacher, teacher_like
    from megattn.training.objectives import Distillation
    from megattn.training.step import evaluate

    own, rows = runtime.pretrained, next(iter(data.validation.values()))
    longest, unit = (
        config.data.seq_length if arguments.length is None else arguments.length,
        config.train.loss_chunks * config.mesh.context,
    )
    if own is None or data.tokenizer is None or config.data.has_preferences:
        raise InputError("--report needs a data.tokenizer, and texts or conversations in data.path")
    if not 0 < longest <= MAX_LENGTH or longest % unit:
        raise InputError(
            f"--length must be a positive multiple of {unit}, which is train.loss_chunks x mesh.context, got {longest}"
        )
    count, tests = -(-_HAYSTACKS // runtime.row_shards) * runtime.row_shards, {}
    for length in (longest // (16 * unit) * unit, longest // (4 * unit) * unit):
        with contextlib.suppress(InputError):  # It is too short.
            tests[length] = haystacks(rows, data.tokenizer, length, count)
    tests[longest] = haystacks(rows, data.tokenizer, longest, count)
    name = arguments.origin or own.origin or (config.model.init_from if differences(own.config, config.model) else None)
    origin = None if name is None else open_teacher(name, "--origin", config, runtime)

    def report(model: Model, count: int) -> None:
        models, lines = {"model": model}, []
        if origin is not None:
            models = {"origin": teacher_like(model, runtime, origin.config, origin.weights_for, {}), **models}
            kl = evaluate(model, rows, Distillation(runtime, models["origin"], 1, 1), count)["kl"]
            lines = [f"The origin is {origin.name}, and the KL divergence from it is {kl:.6f}"]
        profiles = {key: long_context.profile(each, rows, count, tests, runtime) for key, each in models.items()}
        if runtime.hosts.is_first:
            print(*lines, long_context.report(profiles), f"The picture is in {arguments.report}", sep="\n")
            long_context.draw(profiles, arguments.report)

    return report
