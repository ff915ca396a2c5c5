"""`megattn tune CONFIG --chip v6e [key=value ...]` finds the best tiles for a config's own layers and documents."""

from __future__ import annotations

import argparse
import dataclasses
import sys

from megattn.bench.jobs import Job, MeasurementError
from megattn.bench.tuning import layer_job, search
from megattn.cli.arguments import add_config_arguments, choose_chips
from megattn.common.errors import InputError
from megattn.core.tiling import Tiles
from megattn.hardware.chips import CHIPS
from megattn.hardware.environment import has_tpu
from megattn.training.data import load_data
from megattn.training.loader import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--chip", choices=CHIPS, help="needed unless a TPU is attached")
    parser.add_argument("--estimate", action="store_true", help="estimate even if a TPU is attached")


def run(arguments: argparse.Namespace) -> int:
    config, timed = load_config(arguments.config, arguments.overrides), has_tpu() and not arguments.estimate
    if not timed and arguments.chip is None:
        raise InputError("there is no TPU to time: name one to estimate for, such as --chip v6e")
    (chip,) = choose_chips(arguments.chip and [arguments.chip], timed)
    if config.mesh.context > 1 and config.mesh.context_strategy != "ulysses":
        raise InputError(
            f"tune measures whole rows, but mesh.context is {config.mesh.context}: "
            f"add mesh.context=1 data.seq_length={config.data.seq_length // config.mesh.context} to tune one shard"
        )
    ids = load_data(config).rows.batch(0, config.train.part_size // config.mesh.row_shards).segment_ids
    print(f"{'Timed on this' if timed else 'ESTIMATED, with no TPU, for'} {chip}, on the first batch's documents.")
    for index, layer in enumerate(config.model.pattern()):
        key = f"model.layer_pattern.{index}" if config.model.layer_pattern else "model.attention"
        job = layer_job(config, layer, ids, chip, timed)
        print(f"\n{key}: {layer.build_mask()}, {job.work.batch} rows and {job.work.heads} heads on a chip", flush=True)
        better = {name: tiles for name in ("forward", "backward") if (tiles := _tune(job, name))}
        text = ", ".join(f"{name}: {dataclasses.asdict(tiles)}" for name, tiles in better.items()).replace("'", "")
        print(f"  Add to {key}:\n    tiling: {{{text}}}" if better else "  The automatic tiles are as good as any.")
    return 0


def _tune(job: Job, name: str) -> Tiles | None:
    def show(tiles: Tiles | None, result: float | MeasurementError) -> None:
        found = str(result).splitlines()[0] if isinstance(result, MeasurementError) else f"{result:.3f} ms"
        print(f"    {name}, {tiles or 'automatic'}: {found}", file=sys.stderr, flush=True)

    chosen, times = search(job, name, show)
    print(f"  {name}: {times[None]:.3f} ms" + (f", and {times[chosen]:.3f} ms with {chosen}" if chosen else ""))
    return chosen
