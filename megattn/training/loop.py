"""The training loop, from loading the data to sampling from the trained model."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from megattn.backends.self_check.hosts import in_step
from megattn.common.errors import InputError
from megattn.training.ahead import read_ahead
from megattn.training.checkpoints import Checkpoints, Progress
from megattn.training.checkpoints.claim import Claim
from megattn.training.checkpoints.health import Diverged
from megattn.training.checkpoints.state import SPLIT_KEY, identity_of, tensors_of
from megattn.training.data import load_data
from megattn.training.data.rows import Batch
from megattn.training.flops import Meter, Work
from megattn.training.monitor import Monitor
from megattn.training.origins.start import Start
from megattn.training.overview import overview
from megattn.training.profiling import Profile
from megattn.training.report import Report
from megattn.training.runtimes.base import Runtime
from megattn.training.sample import generate, prompt_of
from megattn.training.step import (
    make_optimizer,
    prepare_update,
    read_parts,
    set_steps_done,
    train_step,
    validation_losses,
)

_BATCHES_HELD = 3  # the one in use, and those that are read meanwhile


def train(runtime: Runtime) -> bool:
    """Trains the model. Returns True if the run reached its last step, and False if SIGTERM stopped it."""
    with contextlib.ExitStack() as locks:
        report = Report(runtime.config, runtime.hosts)
        report.lock_folder(locks)
        checkpoints = Checkpoints(Claim(runtime.config, runtime.hosts, locks), runtime)
        try:
            try:
                return _train(runtime, report, checkpoints, Start(runtime, checkpoints, locks))
            finally:
                checkpoints.wait()
        except Diverged as error:
            raise InputError(f"{error}: lower train.lr, or warm up for longer. {checkpoints.way_back()}") from None


def _train(runtime: Runtime, report: Report, checkpoints: Checkpoints, origin: Start) -> bool:
    config, settings, saved = runtime.config, runtime.config.train, checkpoints.newest
    data = load_data(origin.config) if saved is None else load_data(origin.config, saved.run.get(SPLIT_KEY, 1))
    prompt = None if data.tokenizer is None else prompt_of(config, data.tokenizer)
    origin.keep_recipe()
    model = runtime.build_model(data.vocab_size, from_origin=saved is None)
    optimizer = make_optimizer(model, runtime)
    start = checkpoints.resume(tensors_of(model, optimizer), identity_of(config, data))
    set_steps_done(optimizer, start.step, runtime)

    for line in (*origin.lines, *overview(model, data, runtime)):
        report.say(line)
    saved = checkpoints.newest
    monitor = Monitor(model, data, runtime, None if saved is None else saved.health)
    if saved is not None:
        report.say(f"Resuming after step {start.step} of {settings.steps}, from {checkpoints.location}")
        if saved.health is None:
            checkpoints.rate_newest(monitor.measure(start.step))

    meter, steps = Meter(model, data, runtime), range(start.step + 1, settings.steps + 1)

    def read_batch(step: int) -> tuple[list[Batch[np.ndarray]], Work, int]:
        first = start.rows + (step - steps.start) * settings.batch_size
        return read_parts(data.rows, first, runtime), meter.work(first), first + settings.batch_size

    with (
        report.running(start.step, start.loss),
        in_step(runtime.hosts.gather, report.say),
        _noting_sigterm() as sigterm,
        read_ahead(read_batch, steps, threads=1, room=_BATCHES_HELD) as batches,
        Profile(runtime, start.step, report.say) as profile,
    ):
        for step in steps:
            profile.before(step)
            parts, work, rows_read = next(batches)
            lr = prepare_update(optimizer, step, runtime)
            metrics: dict[str, Tensor] = {}
            loss, grad_norm = train_step(model, optimizer, parts, work.targets, runtime, metrics)
            runtime.launch()
            report.add_step(step, work, loss=loss, grad_norm=grad_norm, lr=lr, **metrics)
            monitor.note(step, loss)
            profile.after(step, loss)

            last = step == settings.steps
            if data.validation and (step % settings.eval_every == 0 or last):
                report.add_validation(lambda: validation_losses(model, data, runtime))
            # A failed save also stops all hosts at one step, where `wait` raises its error.
            stopping, every = runtime.hosts.any(sigterm.is_set() or checkpoints.has_failed), settings.checkpoint_every
            if stopping or (every and step % every == 0) or (last and (every or saved or config.model.init_from)):
                checkpoints.wait()
                report.flush()  # raises if the loss is not finite
                health = monitor.measure_quickly(step, loss) if stopping else monitor.measure(step)
                if health.is_ruined and checkpoints.last_good is None:
                    checkpoints.save(Progress(), _initial_tensors(runtime, data.vocab_size), monitor.untrained())
                progress = Progress(step, rows_read, loss.item())
                background = settings.save_in_background and not (stopping or last)
                checkpoints.save(progress, tensors_of(model, optimizer), health, background=background)
            if stopping:
                report.say(f"Stopped by SIGTERM, and saved step {step}. The same command resumes.")
                return False
    report.summarize()
    if config.sample.tokens and prompt is not None and data.tokenizer is not None:
        report.add_sample(generate(model, prompt, data.tokenizer, runtime))
    return True


def _initial_tensors(runtime: Runtime, vocab_size: int) -> dict[str, Tensor]:
    """Draws the state of step 0 again. It is the only good one of a run that diverged before its first save."""
    model = runtime.build_model(vocab_size)
    return tensors_of(model, make_optimizer(model, runtime))


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM sets instead of killing the process.

    This lets the step in progress finish, so that the checkpoint holds a consistent state.
    """
    received = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)
