"""Searches for tiles that beat the automatic ones, on a config's own layers and documents."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megattn.backends.pallas.bridges import outline_of
from megattn.backends.self_check.outline import Dims, Outline, parts_of
from megattn.bench.jobs import Job, MeasurementError, Passes, try_each
from megattn.bench.mod_costs import traced_passes
from megattn.bench.workloads import Workload
from megattn.config.schema import MeshConfig, RunConfig
from megattn.core.serialization import deserialize
from megattn.core.settings import Settings
from megattn.core.split import Split
from megattn.core.tiling import Tiles, Tiling, head_counts
from megattn.estimator.kernel import Estimate
from megattn.layers.config import AttentionConfig, choosing_groups
from megattn.layers.rotary import kernel_rotary
from megattn.layers.selectors.settings import Selector, random_blocks
from megattn.layers.self_attention import SparseSelfAttention, build_score_mod
from megattn.masks.by_document import array_ranks, by_document
from megattn.masks.selection import Selected, with_chosen

_QUERIES, _KEYS, _COLUMNS = (128, 256, 512, 1024), (256, 512, 768, 1024), range(512, 2049)
LEAST_GAIN = 0.01


def layer_job(config: RunConfig, layer: AttentionConfig, ids: np.ndarray, chip: str) -> Job:
    """Returns a job that estimates the first chip's heads of an attention layer, on whole rows."""
    mesh, precision = config.mesh, config.train.precision
    shards = mesh.tensor * (mesh.context if mesh.context_strategy == "ulysses" else 1)
    heads, kv_heads = layer.num_attention_heads, math.lcm(layer.kv_heads, shards)
    work = Workload(len(ids), heads, kv_heads, ids.shape[1], layer.head_size, value_dim=layer.value_size)
    rotary = kernel_rotary(layer, work.length, getattr(torch, precision), chip) if mesh.context == 1 else None
    settings = Settings(layer.build_mask(), layer.scale, layer.softcap, layer.attention_dropout, layer.learnable_sinks)
    options = {"dtype": precision, "rotary_channels": layer.rotary_channels}
    passes = traced_passes(work, settings._replace(rotary=rotary), build_score_mod(layer), **options)
    ranks = array_ranks(ids[:, None], ids[:, None], np)
    if (mask := passes.settings.mask) is not None:
        mask, added = by_document(mask, ids, ids, ranks, len(passes.captured))
        settings = passes.settings._replace(mask=mask, captured=(*passes.settings.captured, *(x for _, x in added)))
        passes = dataclasses.replace(passes, settings=settings, captured=(*passes.captured, *(x for x, _ in added)))
    work = dataclasses.replace(work, heads=heads // shards, kv_heads=kv_heads // shards)
    passes = dataclasses.replace(passes, captured=tuple(x[:, : work.heads] for x in passes.captured))
    if layer.selector is not None and work.length > layer.selector.keys:
        passes = _selecting(passes, layer.selector, ids, work.kv_heads if choosing_groups(layer) > 1 else 1)
    return Job(work, chip, segment_ids=ids, passes=passes)


def _selecting(passes: Passes, selector: Selector, ids: np.ndarray, groups: int) -> Passes:
    """Gives each token random blocks of its own document."""
    tokens = np.arange(ids.shape[1])
    firsts = np.maximum.accumulate(tokens * (np.diff(ids, prepend=ids[:, :1]) != 0), 1)[:, None]
    blocks = random_blocks(np.repeat(tokens - firsts, groups, 1), selector, np.random.default_rng(0))
    starts = np.where(blocks < 0, -1, firsts[..., None] + blocks * selector.block_size).astype(np.int32)
    chosen, mask = Selected(starts, selector.block_size, are_starts=True), passes.settings.mask
    settings = passes.settings._replace(mask=with_chosen(chosen if mask is None else mask & chosen, [chosen]))
    return dataclasses.replace(passes, settings=settings, selection=starts)


def kernel_seconds(
    chip: str, config: RunConfig, layer: AttentionConfig, rows: np.ndarray, quick: bool
) -> tuple[list[dict[str, float]], str]:
    """Returns the seconds of each of a layer's kernels on each row, and the method that estimated them."""
    jobs = [
        dataclasses.replace(layer_job(config, layer, ids[None], chip), tiling=layer.tiling, quick=quick) for ids in rows
    ]
    found = []
    for result in try_each(jobs):
        if isinstance(result, MeasurementError):
            raise result
        assert isinstance(result, Estimate)
        seconds, method = defaultdict[str, float](float), result.method
        found.append(seconds)
        for name, kernel in result.kernels:
            seconds[name.removeprefix("megattn_")] += kernel.seconds
    return list(found), method


def search(
    job: Job, name: str, show: Callable[[Tiles | None, float | MeasurementError], None]
) -> tuple[Tiles | None, dict[Tiles | None, float]]:
    """Searches for the best tiles of the pass `name`, which is "forward" or "backward".

    It returns the best tiles, or None if the automatic tiles are as good, together with the milliseconds of every
    candidate that it tried. `show` is called with each result as it arrives.
    """
    work, times = job.work, dict[Tiles | None, float]()

    def measure(candidates: list[Tiles | None]) -> list[float]:
        assert job.passes is not None
        new, passes = [x for x in candidates if x not in times], dataclasses.replace(job.passes, only=name)
        jobs = [dataclasses.replace(job, passes=passes, tiling=Tiling(**{name: tiles})) for tiles in new]
        for tiles, result in zip(new, try_each(jobs) if jobs else [], strict=True):
            if isinstance(result, MeasurementError) and tiles is None:
                raise result
            times[tiles] = math.inf if isinstance(result, MeasurementError) else result.ms
            show(tiles, result if isinstance(result, MeasurementError) else result.ms)
        return [times[tiles] for tiles in candidates]

    chosen = search_tiles(work.heads, work.kv_heads, work.length, measure)
    return chosen if times[chosen] < (1 - LEAST_GAIN) * times[None] else None, times


def search_tiles(
    heads: int, kv_heads: int, length: int, measure: Callable[[list[Tiles | None]], list[float]]
) -> Tiles | None:
    """Settles a tile's queries and heads first, and then its keys. None stands for the automatic tiles."""

    def best(candidates: list[Tiles | None]) -> Tiles | None:
        times = measure(candidates)
        return candidates[times.index(min(times))]

    longest = length + -length % 128
    counts = [n for n in head_counts(heads, kv_heads) if n <= 8]
    shapes = [(query, count) for query in _QUERIES for count in counts if query <= longest]
    shapes = [(query, count) for query, count in shapes if query * count in _COLUMNS] or shapes[-1:]
    first = best([Tiles(query, min(_KEYS[1], longest), count) for query, count in shapes])
    assert first is not None
    return best([None, *dict.fromkeys(dataclasses.replace(first, key=min(key, longest)) for key in _KEYS)])


def chip_part(config: RunConfig, layer: AttentionConfig, device_type: str, chip: str | None) -> Outline:
    """Runs the layer on meta tensors, and cuts the call that reaches the kernel as the config's mesh would."""
    shape, dtype = (config.train.microbatch_size, config.data.seq_length), getattr(torch, config.train.precision)
    with torch.device("meta"), _Spy() as spy:
        module = SparseSelfAttention(dataclasses.replace(layer, backend="pallas")).to(dtype)
        ids = torch.zeros(shape, dtype=torch.int32)
        module(torch.zeros(*shape, layer.hidden_size, dtype=dtype), segment_ids=ids, position_ids=ids)
    whole = spy.outline._replace(trains=True).with_settings(split=_split(config.mesh))
    is_whole = config.mesh.context == 1 if device_type == "xla" else config.mesh.size == 1
    if is_whole and (rotary := kernel_rotary(layer, shape[1], dtype, chip)) is not None:
        angles = Dims((shape[0], layer.rotary_channels, shape[1]), "float32")
        gains = None if rotary.epsilon is None else Dims((2, layer.head_size), "float32")
        whole = whole._replace(operands=whole.operands._replace(angles=angles, gains=gains)).with_settings(
            rotary=rotary
        )
    return parts_of(whole, [0] * len(config.mesh.shape) if device_type == "tpu" else None)[0]


def _split(mesh: MeshConfig) -> Split | None:
    if mesh.size == 1:
        return None
    split = Split(tuple(mesh.shape), tuple(mesh.shape.values()), tuple(range(mesh.size)), ("data", "fsdp"), ("tensor",))
    context: dict[str, Any] = {"sequence": ("context",), "strategy": mesh.context_strategy}
    context |= {"balanced": mesh.reorders_tokens, "chunk_size": mesh.context_chunk_size}
    return dataclasses.replace(split, **context) if mesh.context > 1 else split


class _Spy(TorchDispatchMode):
    outline: Outline

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.megattn.pallas_forward.default:
            self.outline = outline_of(deserialize(args[0]), tuple((x.shape, x.dtype) for x in args[1]))
        return op(*args, **kwargs or {})
