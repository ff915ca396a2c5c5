"""The process that does the measuring. `jobs` starts it with a file that holds the request and receives the reply."""

from __future__ import annotations

import dataclasses
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from megattn.bench.functions import Function, functions
from megattn.bench.jobs import Job, MeasurementError, Timing
from megattn.estimator.kernel import Estimate, estimate, prepare

_ROUNDS, _CALLS = 5, 20


def measure(job: Job) -> Estimate | Timing:
    """Times or estimates a job.

    Its functions run one after another, so their times add up but their memory does not.
    """
    if job.timed:
        timings = [time_function(function) for function in functions(job)]
        return Timing(sum(timing.ms for timing in timings), max(timing.temp_bytes for timing in timings))
    prepare()
    reports = [estimate(job.chip, function.fn, *function.args) for function in functions(job)]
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


def try_each(jobs: list[Job]) -> list[Estimate | Timing | MeasurementError]:
    return [_attempt(measure, job) for job in jobs]


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Returns the function's result. If the function raises, returns an error that any process can unpickle."""
    try:
        return function(*args)
    except Exception as error:
        failure = MeasurementError(f"{type(error).__name__}: {str(error)[:1000]}")
        failure.add_note(traceback.format_exc())
        return failure


def main(exchange: Path) -> None:
    name, args = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(_attempt(globals()[name], *args)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
