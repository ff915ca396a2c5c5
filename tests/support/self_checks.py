"""Turns the self-check on inside a test's process, and plants faults for it to find."""

import contextlib
import functools
import logging
import os
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import torch

from megattn.backends.pallas import bridges
from megattn.backends.self_check import gate, ladder, trial, verdicts
from megattn.core.serialization import deserialize

_GRADIENTS = ("dq", "dk", "dv", "d_captured 0")


def restart():
    """Forgets what a new process would not know."""
    for cache in (gate._alone, gate._together, ladder._once):
        cache.cache_clear()
    verdicts._known.clear()


@contextlib.contextmanager
def checking(cache):
    """Yields `trials`, which lists the parts that were tried, and `warnings()`."""
    run, trials, log, handler = trial.run, [], logging.getLogger("megattn.self_check"), BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    restart()
    log.addHandler(handler)
    try:
        with (
            mock.patch.dict(os.environ, MEGATTN_SELF_CHECK="1", MEGATTN_CACHE=str(cache)),
            mock.patch.object(trial, "run", lambda part, device: trials.append(part) or run(part, device)),
        ):
            yield SimpleNamespace(trials=trials, warnings=lambda: [record.getMessage() for record in handler.buffer])
    finally:
        log.removeHandler(handler)
        restart()


@functools.cache
def _paths(job, signature):
    own = deserialize(job)
    outline = bridges.outline_of(own, signature)._replace(trains=True)
    return {word for words in trial.layouts(outline, "cpu", own.chip) for word in words}


def planted(result, path=None):
    """Makes `result` 8% too large in its last head, or fails to "compile", in each Pallas call that takes `path`."""
    call = bridges._call

    def faulty(job, tensors):
        names = deserialize(job).names
        signature = tuple((x.shape, x.dtype) for x in tensors[: len(names)])
        if "q" not in names or (path is not None and path not in _paths(job, signature)):
            return call(job, tensors)
        if result == "compile":
            raise RuntimeError("Mosaic failed to compile TPU kernel")
        found, results = list(call(job, tensors)), _GRADIENTS if tensors[len(names) :] else ("out", "lse")
        if result == "d_gains" and tensors[len(names) :]:
            found[-1] = found[-1] * 1.08
        elif result in results:
            x = found[results.index(result)]
            gains = torch.tensor([1.0] * (x.shape[1] - 1) + [1.08], dtype=x.dtype)[:, None, None]
            found[results.index(result)] = x * gains.to(x.device)
        return found

    return mock.patch.object(bridges, "_call", faulty)
