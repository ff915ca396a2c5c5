"""Describes the device under test, and lists the checks that suit it."""

from __future__ import annotations

from typing import Any

from megattn.bench import trials
from megattn.bench.checkup.features import CONFIGS, FEATURES, STRATEGIES
from megattn.hardware import devices, versions
from megattn.hardware.environment import attached_tpu
from megattn.hardware.present import choose_device, devices_present, start_device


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
    checks = {"features": list(FEATURES), "strategies": strategies, "configs": CONFIGS if chip else ()}
    return facts | checks | {"passed": True, "rows": rows}
