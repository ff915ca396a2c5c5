"""Describes the device, and holds each feature and each shipped config's kernels against a float64 reference."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from megattn import masks
from megattn.backends.self_check import gate, ladder
from megattn.bench import trials
from megattn.bench.trials import Trial
from megattn.bench.tuning import chip_part
from megattn.config.loader import read_draft, shipped_configs
from megattn.core.split import STRATEGIES as CONTEXT_STRATEGIES
from megattn.core.tiling import TUNED_PATHS
from megattn.doctor.report import anonymous
from megattn.hardware import devices, versions
from megattn.hardware.devices import choose_device, devices_present, prepare_xla, start_device, tpu_chip
from megattn.hardware.environment import attached_tpu
from megattn.parallel import Sharding
from megattn.training.run_config import load_config

_CAUSAL = masks.causal()
_FEATURES = (
    *trials.TRIALS,
    Trial("a window on both sides, one KV head", masks.window(100, 60), 512, 64, kv_heads=1),
    Trial("chunks and a prefix, no shared KV heads", masks.chunked(192) | masks.prefix(40), 512, 128, kv_heads=4),
    Trial("a layout of blocks", masks.blocks(np.tri(4, dtype=bool) & ~np.eye(4, k=-2, dtype=bool), 128), 512, 64),
    Trial("a mask for each head", masks.per_head([_CAUSAL, masks.window(70)] * 2), 384, 64),
    Trial("a mask_mod", masks.from_mod(lambda b, h, i, j: (j <= i) & ((i - j) % 3 != 1)), 384, 64),
    Trial("a prompt with two completions", _CAUSAL, 768, 64, parents=(-1, 0, 0)),
    Trial("a score_mod that learns", _CAUSAL, 384, 64, learned_bias=True),
    Trial("lse and row maxima", _CAUSAL, 384, 64, stats=True),
    Trial("dropout", _CAUSAL, 128, 64, value_size=256, dropout=0.25),
    Trial("heads of 256", _CAUSAL, 512, 256, softcap=50.0),
    Trial("latent heads: keys of 192, values of 128", _CAUSAL, 512, 192, value_size=128),
    Trial("fewer queries than keys", _CAUSAL, 512, 128, queries=100),
    Trial("decoding at each row's own position", _CAUSAL, 512, 128, trains=False, queries=1, q_offset=(77, 400)),
    Trial("float32", _CAUSAL, 384, 160, softcap=5.0, float32=True),
)
FEATURES = {trial.name: trial for trial in _FEATURES}
STRATEGIES = ("heads", *CONTEXT_STRATEGIES)
_VIRTUAL_DEVICES = 4


def _configs() -> list[str]:
    """Returns the shipped configs that describe their own layers. The others need transformers, or a download."""
    keys = "model.init_from", "model.config_from", "model.transformers"
    return [name for name in shipped_configs() if not any(map(read_draft(name, ()).select, keys))]


def describe(asked: str) -> dict[str, Any]:
    present = devices_present(versions.installed(), attached_tpu())
    kind = choose_device(asked, present)
    device, count = start_device(kind), 1
    chip = devices.tpu_chip(kind)
    if kind == "xla" and chip:
        import torch_xla.runtime as xr

        count = xr.global_runtime_device_count()
    rows = {"Device": f"{kind}: {present[kind]}" + (f", {count} chips" if count > 1 else "")}
    rows |= {f"auto, {use}": f"{choice.backend}, because {choice.reason}" for use, choice in trials.choices(device)}
    strategies = STRATEGIES if kind == "xla" and (count > 1 or not chip) else ()
    facts = {"kind": kind, "chip": chip, "count": count, "small": kind != "cuda" and not chip}
    checks = {"features": list(FEATURES), "strategies": strategies, "configs": _configs() if chip else ()}
    return facts | checks | {"passed": True, "rows": rows}


def check_feature(name: str, device: str, backend: str) -> dict[str, Any]:
    return _check(FEATURES[name], device, backend, None)


def check_strategy(name: str, device: str, backend: str) -> dict[str, Any]:
    """Splits the heads or the sequence over a torch_xla mesh. It needs a process in which XLA has run nothing else."""
    prepare_xla(_VIRTUAL_DEVICES)
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    count = xr.global_runtime_device_count()
    shards = min(count, 4)
    mesh = xs.Mesh(np.arange(count), (count // shards, shards), ("copies", "shards"))
    split: dict[str, Any] = {"heads": "shards"} if name == "heads" else {"sequence": "shards", "strategy": name}
    return _check(Trial(name, _CAUSAL, 256 * shards, 128, softcap=5.0), device, backend, Sharding(mesh, **split))


def check_config(name: str, kind: str) -> dict[str, Any]:
    """Runs the self-check on each layer's kernels at their real size. If one fails, it tries the plain one too."""
    config, device, lines, passed = load_config(name), start_device(kind), [], True
    for part in dict.fromkeys(chip_part(config, layer, kind, tpu_chip(kind)) for layer in config.model.pattern()):
        for own in (part, part.without_rotary().with_settings(without=TUNED_PATHS)):
            fault = gate.apart(functools.partial(ladder.tried, own, device), device).fault
            label = f"{own} ({ladder.described(own, device)})" if own is part else "its plain configuration"
            lines.append(f"{label}: {anonymous(fault) if fault else 'passed'}")
            if fault is None:
                break
            passed = False
    return {"passed": passed, "detail": ". ".join(lines)}


def _check(trial: Trial, name: str, backend: str, sharding: Sharding | None) -> dict[str, Any]:
    device = start_device(name)
    errors, limit = trials.errors(trial, device, backend, sharding), trials.TOLERANCE[trials.dtype_of(trial, device)]
    listed = ", ".join(f"{result} {error:.1e}" for result, error in errors.items())
    return {"passed": all(error <= limit for error in errors.values()), "detail": f"{listed} (limit {limit:g})"}
