"""The training loop, from loading the data to sampling from the trained model."""

from __future__ import annotations

import contextlib
import posixpath
import signal

import numpy as np
from torch import Tensor

from megattn.backends.self_check.hosts import in_step
from megattn.common.errors import InputError
from megattn.training.ahead import read_ahead
from megattn.training.checkpoints import Checkpoints, Progress
from megattn.training.checkpoints.claim import Claim
from megattn.training.checkpoints.health import Diverged
from megattn.training.checkpoints.state import identity_of, tensors_of, versions_in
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
from megattn.training.signals import noting_signals
from megattn.training.step import (
    check_validation_rows,
    make_optimizer,
    prepare_update,
    read_parts,
    set_steps_done,
    train_step,
    validation_losses,
)

_BATCHES_HELD = 3  # the one in use, and those that are read meanwhile


def train(runtime: Runtime) -> int:
    """Trains the model. Returns 0 if the run reached its last step, and else the signal that stopped it."""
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


def _train(runtime: Runtime, report: Report, checkpoints: Checkpoints, origin: Start) -> int:
    config, settings, saved = runtime.config, runtime.config.train, checkpoints.newest
    data = load_data(origin.config) if saved is None else load_data(origin.config, *versions_in(saved.run))
    prompt = None if data.tokenizer is None else prompt_of(config, data.tokenizer, config.data.seq_length)
    check_validation_rows(data, runtime)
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

    resumes = settings.checkpoint_every or settings.checkpoint_dir or saved or config.model.init_from

    def read_batch(step: int) -> tuple[list[Batch[np.ndarray]], Work, int]:
        first = start.rows + (step - steps.start) * settings.batch_size
        return read_parts(data.rows, first, runtime), meter.work(first), first + settings.batch_size

    with (
        report.running(start.step, start.loss),
        in_step(runtime.hosts.gather, report.say),
        noting_signals() as signals,
        read_ahead(read_batch, steps, threads=1, room=_BATCHES_HELD) as batches,
        Profile(runtime, start.step, report.say) as profile,
    ):
        batch, unreadable = next(batches, None), None
        for step in steps:
            profile.before(step)
            assert batch is not None
            parts, work, rows_read = batch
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
            try:  # The next batch is taken now, so that this step is saved if that cannot be read.
                batch = next(batches, None)
            except (InputError, OSError) as error:
                unreadable = str(error)
            # A failed save also stops all hosts at one step, where `wait` raises its error.
            stopping = runtime.hosts.any(bool(signals or unreadable or checkpoints.has_failed))
            received, fault = _causes(signals, unreadable, runtime) if stopping else (0, None)
            every = settings.checkpoint_every
            if not (stopping or last or (every and step % every == 0)):
                continue
            checkpoints.wait()
            report.flush()  # raises if the loss is not finite
            health = monitor.measure_quickly(step, loss) if stopping else monitor.measure(step)
            progress, tensors = Progress(step, rows_read, loss.item()), tensors_of(model, optimizer)
            if resumes or received not in (0, signal.SIGINT):
                if health.is_ruined and checkpoints.last_good is None:
                    checkpoints.save(Progress(), _initial_tensors(runtime, data.vocab_size), monitor.untrained())
                background = settings.save_in_background and not (stopping or last)
                checkpoints.save(progress, tensors, health, background=background)
                kept, how = f"saved step {step}", "The same command resumes."
            else:
                folder = checkpoints.save_last(progress, tensors, health)
                kept = f"saved step {step} as {folder}"
                how = f"To resume, add train.checkpoint_dir={posixpath.dirname(str(folder))} to the command."
                if not stopping:
                    report.say(f"Saved the last step as {folder}")
            if fault is not None:
                raise InputError(f"{fault}. The run {kept}, and model.init_from={config.output_dir} starts from that")
            if stopping:
                report.say(f"Stopped by {signal.Signals(received).name}, and {kept}. {how}")
                return received
    report.summarize()
    if config.sample.tokens and prompt is not None and data.tokenizer is not None:
        report.add_sample(generate(model, prompt, data.tokenizer, runtime))
    return 0


def _causes(signals: list[int], unreadable: str | None, runtime: Runtime) -> tuple[int, str | None]:
    """Returns the signal and the fault in the data for which all hosts stop. Only one host may have met each."""
    every = runtime.hosts.to_first(lambda: (max(signals, default=0), unreadable))
    return runtime.hosts.from_first(lambda: (max(x[0] for x in every), next((x[1] for x in every if x[1]), None)))


def _initial_tensors(runtime: Runtime, vocab_size: int) -> dict[str, Tensor]:
    """Draws the state of step 0 again. It is the only good one of a run that diverged before its first save."""
    model = runtime.build_model(vocab_size)
    return tensors_of(model, make_optimizer(model, runtime))
