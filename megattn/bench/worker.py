"""The JAX functions that are measured, ours and the peers', and their timing or estimate in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from megattn.bench.jobs import Job, Passes, Setting, Timing
from megattn.bench.workloads import Workload
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.estimator.kernel import Estimate, estimate, prepare, usual_method
from megattn.pallas import attention, export, jax_compat

Attend = Callable[[Any, Any, Any, Any], Any]  # q, k, v, segment ids
_PACKAGES = {
    "splash": "jax.experimental.pallas.ops.tpu.splash_attention",
    "tokamax": "tokamax._src.ops.splash_attention",  # its public op does not take these settings
}
_ROUNDS, _CALLS = 5, 20


class Function(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]  # shapes for the data, and real segment ids


def functions(job: Job) -> list[Function]:
    work = job.work
    ids = work.segment_ids() if job.segment_ids is None else job.segment_ids
    if job.passes is not None:
        return [_passes(job, job.passes)]
    if job.decodes:
        q, k, v, _ = work.shapes(work.batch)
        shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((*q[:2], 1, q[3]), k, v))
        return [Function(_ours(job), (*shapes, ids))]
    if job.selection is not None:
        return [_with_backward(_selecting(job), work, (work.batch,), job.selection.indices)]
    if job.peer is None:
        return [_with_backward(_ours(job), work, (work.batch,), ids)]
    assert job.setting is not None
    jax_compat.older_mosaic_ir.keep()
    attend = _peer(job.peer, work, job.setting)
    if work.batch == 1 or job.setting.get("rows"):
        return [_with_backward(attend, work, (), row) for row in ids]
    return [_with_backward(jax.vmap(attend), work, (work.batch,), ids)]


def _with_backward(attend: Attend, work: Workload, lead: tuple[int, ...], ids: Any) -> Function:
    def both_passes(q: Any, k: Any, v: Any, cotangent: Any, ids: Any) -> Any:
        out, pull = jax.vjp(lambda q, k, v: attend(q, k, v, ids), q, k, v)
        return out, pull(cotangent)

    return Function(both_passes, (*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in work.shapes(*lead)), ids))


def _ours(job: Job) -> Attend:
    work = job.work
    mask, packed = work.mask() if job.mask is None else job.mask, work.documents or job.segment_ids is not None
    return lambda q, k, v, ids: attention(
        q, k, v, mask=mask, segment_ids=ids if packed else None, softcap=work.softcap, chip=job.chip, tiling=job.tiling
    )


def _selecting(job: Job) -> Attend:
    """The indices are an argument, so that the compiler cannot sort them in advance."""

    def attend(q: Any, k: Any, v: Any, indices: Any) -> Any:
        mask = job.work.mask() & dataclasses.replace(job.selection, indices=indices)
        return attention(q, k, v, mask=mask, softcap=job.work.softcap, chip=job.chip)

    return attend


def _passes(job: Job, passes: Passes) -> Function:
    jax_compat.older_mosaic_ir.keep()
    work, rotary = job.work, passes.settings.rotary
    q, k, v, out = (jax.ShapeDtypeStruct(shape, passes.dtype) for shape in work.shapes(work.batch))
    operands = Operands(q, k, v, job.segment_ids, job.segment_ids, passes.captured, selection=passes.selection)
    if passes.settings.dropout:
        operands = operands._replace(seed=np.array([1, 2], np.int32))
    if rotary is not None:
        angles = jax.ShapeDtypeStruct((work.batch, passes.rotary_channels, work.length), jnp.float32)
        gains = None if rotary.epsilon is None else jax.ShapeDtypeStruct((2, work.head_dim), jnp.float32)
        operands = operands._replace(angles=angles, gains=gains)
    names, arrays = operands.flatten()
    program = _program(passes.settings._replace(tiling=job.tiling), names, job.chip)
    statistics = 1 + passes.settings.returns_max(q.dtype)

    def both_passes(q: Any, k: Any, v: Any, out: Any, d_out: Any, *rest: Any) -> Any:
        operands = q, k, v, *rest[statistics:]
        saved = (out, *rest[:statistics]) if passes.only == "backward" else program(*operands)
        gradients = None if passes.only == "forward" else program(*operands, *saved, d_out)
        return None if passes.only == "backward" else saved, gradients

    lse = jax.ShapeDtypeStruct((work.batch, work.heads, 1, work.length), jnp.float32)
    return Function(both_passes, (q, k, v, out, out, *[lse] * statistics, *arrays[3:]))


@functools.lru_cache(8)
def _program(settings: Settings, names: tuple[str, ...], chip: str) -> Callable[..., Any]:
    """Jobs that differ only in their documents share one trace, and so one layout of each kernel."""
    return jax.jit(export.program(settings, names, chip))


def _peer(peer: str, work: Workload, setting: Setting) -> Attend:
    kernels, masks = (importlib.import_module(f"{_PACKAGES[peer]}.splash_attention_{x}") for x in ("kernel", "mask"))
    shape = (work.length, work.length)
    mask = masks.LocalMask(shape, (work.window - 1, 0), 0) if work.window else masks.CausalMask(shape)
    blocks = (*setting["forward"], *setting["backward"])
    layouts = {f"{x}_layout": kernels.QKVLayout(int(code)) for x, code in zip("qkv", setting["layout"], strict=True)}
    options = layouts | setting["options"]
    if peer == "splash":
        kernel = kernels.make_splash_mha(
            masks.MultiHeadMask([mask] * work.heads),
            head_shards=1,
            q_seq_shards=1,
            attn_logits_soft_cap=work.softcap,
            block_sizes=kernels.BlockSizes(*blocks, use_fused_bwd_kernel=True, **options),
        )
    else:
        config = kernels.SplashConfig(*blocks, attn_logits_soft_cap=work.softcap, **options)
        kernel = kernels.make_splash_mha(mask, config=config, q_seq_shards=1)
    return lambda q, k, v, ids: kernel(q, k, v, kernels.SegmentIds(ids, ids) if work.documents else None)


def measure(job: Job) -> Estimate | Timing:
    """Times or estimates a job.

    Its functions run one after another, so their times add up but their memory does not.
    """
    if job.timed:
        timings = [time_function(function) for function in functions(job)]
        return Timing(sum(timing.ms for timing in timings), max(timing.temp_bytes for timing in timings))
    if usual_method() == "compiler":
        prepare()  # The peers load libtpu as they are built.
    reports = [estimate(job.chip, function.fn, *function.args, quick=job.quick) for function in functions(job)]
    return dataclasses.replace(
        reports[0],
        kernels=[kernel for report in reports for kernel in report.kernels],
        xla_seconds=sum(report.xla_seconds for report in reports),
    )


def time_function(function: Function) -> Timing:
    """Times a function on the attached TPU, and returns the best of several rounds.

    Each round queues its calls back to back, which hides the host's dispatch time.
    """
    args = [
        jax.random.normal(jax.random.key(seed), x.shape, x.dtype)
        if isinstance(x, jax.ShapeDtypeStruct)
        else jax.device_put(x)
        for seed, x in enumerate(function.args)
    ]
    compiled = jax.jit(function.fn).lower(*args).compile()
    jax.block_until_ready(compiled(*args))
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = compiled(*args)
        jax.block_until_ready(result)
        rounds.append(time.perf_counter() - start)
    memory: Any = compiled.memory_analysis()
    return Timing(1e3 * min(rounds) / _CALLS, memory.temp_size_in_bytes)


def device_kind() -> str:
    return jax.devices()[0].device_kind
