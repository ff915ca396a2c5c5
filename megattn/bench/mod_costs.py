"""What FlexAttention's mods cost in the kernel, beside the built-in masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from megattn import masks, mods
from megattn.bench.jobs import Job, Passes, measure
from megattn.bench.table import Check
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.core.settings import Settings
from megattn.formulas.tracing.binding import Binding


class _Variant(NamedTuple):
    workload: str
    mask: masks.Mask
    score_mod: Callable[..., Any] | None
    most: float | None  # times the workload's own time


def _flex_alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score + (kv_idx - q_idx) * torch.exp2((h + 1) * (-8 / 32))


_VARIANTS = {
    "causal as a mask_mod": _Variant("causal", masks.from_mod(lambda b, h, q, kv: q >= kv), None, 1.05),
    "window as a mask_mod": _Variant(
        "window", masks.from_mod(lambda b, h, q, kv: (q >= kv) & (q - kv < 1024)), None, 1.05
    ),
    "ALiBi as a score_mod": _Variant("causal", masks.causal(), _flex_alibi, 1.2),
    "mods.Alibi": _Variant("causal", masks.causal(), mods.Alibi(32), 1.2),
    "mods.RelativeBias, trained": _Variant("causal", masks.causal(), mods.RelativeBias(32), None),
}


def traced_passes(work: Workload, settings: Settings, score_mod: Callable[..., Any] | None, **options: Any) -> Passes:
    binding = Binding((work.batch, work.heads, work.length, work.length), torch.device("cpu"), torch.float32)
    settings = settings.traced(binding, score_mod)
    return Passes(settings, tuple(x.detach().numpy() for x in binding.tensors), **options)


def compare(chips: list[str], timed: bool) -> list[Check]:
    checks = []
    for chip in chips:
        plain = {name: measure(Job(WORKLOADS[name], chip, timed)).ms for name in ("causal", "window")}
        for name, (workload, mask, score_mod, most) in _VARIANTS.items():
            work = WORKLOADS[workload]
            passes = traced_passes(work, Settings(mask, work.head_dim**-0.5), score_mod)
            ratio = measure(Job(work, chip, timed, passes=passes)).ms / plain[workload]
            checks.append(Check(f"{chip}: {name}, over built-in {workload}", ratio, "x", most))
    return checks
