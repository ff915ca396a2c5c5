"""`megattn tune CONFIG [key=value ...]` finds the fastest kernel for a config's own layers and documents."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
from collections.abc import Iterator

import numpy as np

from megattn.backends.registry import PALLAS_BACKENDS
from megattn.backends.self_check.verdicts import store_winner
from megattn.bench import chip_tuning
from megattn.bench.jobs import Job, MeasurementError
from megattn.bench.tuning import chip_part, layer_job, search
from megattn.cli.common import add_config_arguments, choose_chips
from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.core.tiling import Tiles
from megattn.data.load import load_data
from megattn.estimator.kernel import METHODS, usual_method
from megattn.hardware import versions
from megattn.hardware.chips import CHIPS
from megattn.hardware.devices import devices_present
from megattn.hardware.environment import attached_tpu, has_tpu
from megattn.layers.config import AttentionConfig
from megattn.training.run_config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--chip", choices=CHIPS, help="needed unless a TPU is attached")
    parser.add_argument("--estimate", action="store_true", help="estimate even if a TPU is attached")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    if config.data.has_preferences:
        raise InputError("data.chosen_key is set, but DPO's kernels follow trees, which are not tuned: train as it is")
    if has_tpu() and not arguments.estimate:
        _time(config, arguments.chip)
    elif arguments.chip is None:
        raise InputError("there is no TPU to time: name one to estimate for, such as --chip v6e")
    else:
        _estimate(config, choose_chips([arguments.chip], timed=False)[0])
    return 0


def _layers(config: RunConfig) -> Iterator[tuple[str, AttentionConfig]]:
    for index, layer in enumerate(config.model.pattern()):
        yield f"model.layer_pattern.{index}" if config.model.layer_pattern else "model.attention", layer


def _documents(config: RunConfig) -> np.ndarray:
    return load_data(config).rows.batch(0, config.train.microbatch_size // config.mesh.row_shards).segment_ids


def _time(config: RunConfig, asked: str | None) -> None:
    chip = str(attached_tpu())
    if chip not in CHIPS or asked not in (None, chip):
        raise InputError(f"this machine has a {chip}, so it cannot time {asked or 'the kernel'}: add --estimate")
    kind = next((name for name, text in devices_present(versions.installed(), chip).items() if "TPU" in text), None)
    if kind is None:
        raise InputError(f"torch cannot reach this {chip}: run `megattn doctor` to see why, or add --estimate")

    def show(candidate: chip_tuning.Candidate, result: float | str) -> None:
        found = f"rejected, since {result.splitlines()[0]}" if isinstance(result, str) else f"{result:.3f} ms"
        print(f"    {candidate}: {found}", file=sys.stderr, flush=True)

    ids = _documents(config)
    print(f"Timed on one chip of this {chip}, on the first batch's documents.")
    for key, layer in _layers(config):
        part = chip_part(config, dataclasses.replace(layer, tiling=None), kind, chip)
        print(f"\n{key}: {part}", flush=True)
        winner, times = chip_tuning.search(part, ids, kind, chip, show)
        default = times[chip_tuning.Candidate()]
        beside = f"the default took {default:.3f} ms" if default < math.inf else "the default was rejected"
        print(f"  The winner is {winner}, at {times[winner]:.3f} ms; {beside}.", flush=True)
        print(f"  Later runs find it in {store_winner(part, chip, *winner)}")
        if layer.tiling is not None or layer.backend not in ("auto", *PALLAS_BACKENDS):
            print(f"  They take it only if you remove {key}.{'backend' if layer.tiling is None else 'tiling'}.")


def _estimate(config: RunConfig, chip: str) -> None:
    if config.mesh.context > 1 and config.mesh.context_strategy != "ulysses":
        raise InputError(
            f"tune estimates whole rows, but mesh.context is {config.mesh.context}: "
            f"add mesh.context=1 data.seq_length={config.data.seq_length // config.mesh.context} to tune one shard"
        )
    if any(layer.selector for layer in config.model.pattern()):
        raise InputError("tiles would keep a layer with a selector from gathering its blocks: keep its automatic ones")
    ids = _documents(config)
    print(f"ESTIMATED from {METHODS[usual_method()]}, with no TPU, for {chip}, on the first batch's documents.")
    for key, layer in _layers(config):
        job = layer_job(config, layer, ids, chip)
        print(f"\n{key}: {layer.build_mask()}, {job.work.batch} rows and {job.work.heads} heads on a chip", flush=True)
        better = {name: tiles for name in ("forward", "backward") if (tiles := _tune(job, name))}
        text = ", ".join(f"{name}: {dataclasses.asdict(tiles)}" for name, tiles in better.items()).replace("'", "")
        print(f"  Add to {key}:\n    tiling: {{{text}}}" if better else "  The automatic tiles are as good as any.")


def _tune(job: Job, name: str) -> Tiles | None:
    def show(tiles: Tiles | None, result: float | MeasurementError) -> None:
        found = str(result).splitlines()[0] if isinstance(result, MeasurementError) else f"{result:.3f} ms"
        print(f"    {name}, {tiles or 'automatic'}: {found}", file=sys.stderr, flush=True)

    chosen, times = search(job, name, show)
    print(f"  {name}: {times[None]:.3f} ms" + (f", and {times[chosen]:.3f} ms with {chosen}" if chosen else ""))
    return chosen
