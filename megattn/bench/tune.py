"""`megattn tune CONFIG --chip v6e [key=value ...]`: the best tiles for a config's own layers and documents."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys

import numpy as np

from megattn._errors import InputError
from megattn._offline_env import has_tpu
from megattn._spec import Spec
from megattn.bench._jobs import Job, MeasurementError, try_each
from megattn.bench._mods import traced_passes
from megattn.bench._rows import RATINGS
from megattn.bench._workloads import Workload
from megattn.bench.command import choose_chips
from megattn.config import AttentionConfig
from megattn.module import _build_score_mod
from megattn.tiling import Tiles, Tiling
from megattn.training import command as training
from megattn.training.data import load_data
from megattn.training.loader import load_config
from megattn.training.schema import RunConfig

_QUERIES, _KEYS, _COLUMNS = (128, 256, 512, 1024), (256, 512, 1024), range(512, 2049)
_LEAST_GAIN = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_arguments(parser)
    parser.add_argument("--chip", choices=RATINGS, help="needed unless a TPU is attached")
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
        job = _job(config, layer, ids, chip, timed)
        print(f"\n{key}: {layer.build_mask()}, {job.work.batch} rows and {job.work.heads} heads on a chip", flush=True)
        better = {name: tiles for name in ("forward", "backward") if (tiles := _tune(job, name))}
        text = ", ".join(f"{name}: {dataclasses.asdict(tiles)}" for name, tiles in better.items()).replace("'", "")
        print(f"  Add to {key}:\n    tiling: {{{text}}}" if better else "  The automatic tiles are as good as any.")
    return 0


def _job(config: RunConfig, layer: AttentionConfig, ids: np.ndarray, chip: str, timed: bool) -> Job:
    """The first chip's share of a layer."""
    shards = config.mesh.tensor * config.mesh.context
    heads, kv_heads = layer.num_attention_heads, math.lcm(layer.kv_heads, shards)
    work = Workload(len(ids), heads, kv_heads, ids.shape[1], layer.head_size)
    scale = layer.head_size**-0.5 if layer.softmax_scale is None else layer.softmax_scale
    spec = Spec(layer.build_mask(), scale, layer.softcap, layer.attention_dropout)
    passes = traced_passes(work, spec, _build_score_mod(layer), dtype=config.train.precision)
    work = dataclasses.replace(work, heads=heads // shards, kv_heads=kv_heads // shards)
    passes = dataclasses.replace(passes, captured=tuple(x[:, : work.heads] for x in passes.captured))
    return Job(work, chip, timed, segment_ids=ids, passes=passes)


def _tune(job: Job, name: str) -> Tiles | None:
    """Tiles for one pass that beat the automatic ones. It settles queries and heads first, and then keys."""
    work, times = job.work, dict[Tiles | None, float]()

    def best(candidates: list[Tiles | None]) -> Tiles | None:
        assert job.passes is not None
        new, passes = [x for x in candidates if x not in times], dataclasses.replace(job.passes, only=name)
        jobs = [dataclasses.replace(job, passes=passes, tiling=Tiling(**{name: tiles})) for tiles in new]
        for tiles, result in zip(new, try_each(jobs) if jobs else [], strict=True):
            if isinstance(result, MeasurementError) and tiles is None:
                raise result
            times[tiles] = math.inf if isinstance(result, MeasurementError) else result.ms
            found = str(result).splitlines()[0] if isinstance(result, MeasurementError) else f"{result.ms:.3f} ms"
            print(f"    {name}, {tiles or 'automatic'}: {found}", file=sys.stderr, flush=True)
        return min(candidates, key=times.__getitem__)

    group, longest = work.heads // work.kv_heads, work.length + -work.length % 128
    counts = [n for n in range(1, 9) if work.heads % n == 0 and (group % n == 0 or n % group == 0)]
    shapes = [(query, heads) for query in _QUERIES for heads in counts if query <= longest]
    shapes = [(query, heads) for query, heads in shapes if query * heads in _COLUMNS] or shapes[-1:]
    first = best([Tiles(query, min(_KEYS[1], longest), heads) for query, heads in shapes])
    assert first is not None
    chosen = best([None, *dict.fromkeys(dataclasses.replace(first, key=min(key, longest)) for key in _KEYS)])
    chosen = chosen if times[chosen] < (1 - _LEAST_GAIN) * times[None] else None
    print(f"  {name}: {times[None]:.3f} ms" + (f", and {times[chosen]:.3f} ms with {chosen}" if chosen else ""))
    return chosen
