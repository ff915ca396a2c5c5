"""How close decoding comes to the time that it takes to read the keys and values once."""

from __future__ import annotations

import math

from megattn.bench.jobs import Job, measure
from megattn.bench.table import Check
from megattn.bench.workloads import Workload
from megattn.hardware.chips import CHIPS

WORK = Workload(batch=8, length=32768)
_LEAST_SHARE = 0.9  # of HBM's bandwidth


def compare(chips: list[str], timed: bool) -> list[Check]:
    checks, nbytes = [], sum(2 * math.prod(shape) for shape in WORK.shapes(WORK.batch)[1:3])
    for chip in chips:
        ms, rates = measure(Job(WORK, chip, timed, decodes=True)).ms, CHIPS[chip].rates
        most = None if rates is None else round(1e3 * nbytes / rates.hbm / _LEAST_SHARE, 3)
        checks.append(Check(f"{chip}: one token for each of 8 rows of 32,768 keys", ms, "ms", most))
    return checks
