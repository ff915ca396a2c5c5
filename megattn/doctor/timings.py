"""Times the benchmark's rows and a short training run, as a torch program runs them."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from megattn.bench import trials
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.doctor.short_run import STEPS, overrides
from megattn.functional import attention
from megattn.hardware.devices import start_device
from megattn.training.loop import train
from megattn.training.run_config import load_config
from megattn.training.runtimes import start_runtime


def workload(name: str, small: bool) -> Workload:
    work = WORKLOADS[name]
    if not small:
        return work
    return dataclasses.replace(
        work,
        batch=min(work.batch, 2),
        heads=work.heads // work.kv_heads,
        kv_heads=1,
        length=max(work.length // 16, 128),
        window=work.window and work.window // 16,
    )


def time_row(name: str, kind: str, backend: str, small: bool) -> dict[str, Any]:
    device, work, calls = start_device(kind), workload(name, small), 1 if small else 10
    dtype = trials.dtype_for(device)
    *inputs, d_out = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in work.shapes(work.batch))
    ids = torch.from_numpy(work.segment_ids()).to(device) if work.documents else None
    (q, k, v), mask = inputs, work.mask()

    def both_passes() -> tuple[torch.Tensor, ...]:
        out = attention(q, k, v, mask, ids, softcap=work.softcap, backend=backend)
        return torch.autograd.grad(out, inputs, d_out.detach())

    seconds, gradients = trials.best_seconds(both_passes, kind, calls)
    passed = all(bool(x.isfinite().all()) for x in gradients)
    rate = f"{work.useful_flops() / seconds / 1e12:.3g} TFLOP/s" + ("" if passed else ", but a gradient is not finite")
    return {"passed": passed, "ms": 1e3 * seconds, "detail": f"{1e3 * seconds:.3f} ms, {rate}"}


def time_training(config: str, kind: str, backend: str, devices: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        runtime = start_runtime(
            load_config(config, [*overrides(kind, backend, devices), f"output_dir={json.dumps(folder)}"])
        )
        train(runtime)
        runtime.hosts.leave()
        if not runtime.hosts.is_first:
            return {"passed": True, "detail": "it ran, and another host's report has the figures"}
        first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    ms = 1e3 * last["tokens"] / last["tokens_per_second"]
    detail = f"loss {first['loss']:.3f} -> {last['loss']:.3f} in {STEPS} steps on {runtime}; {ms:.1f} ms a step, "
    detail += f"{last['tokens_per_second']:,.0f} tokens/s, {last['tflops_per_second']:.3g} TFLOP/s"
    if "mfu" in last:
        detail += f", MFU {last['mfu']:.1%}"
    return {"passed": last["loss"] < first["loss"], "ms": ms, "detail": detail}
