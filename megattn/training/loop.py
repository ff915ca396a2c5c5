"""The training loop, from loading the data to sampling from the trained model."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

from megattn.training.checkpoints import Checkpoints, Progress
from megattn.training.checkpoints.state import identity_of, tensors_of
from megattn.training.data import load_data
from megattn.training.report import Report
from megattn.training.runtimes.base import Runtime
from megattn.training.sample import generate
from megattn.training.step import evaluate, make_optimizer, prepare_update, read_parts, set_steps_done, train_step


def train(runtime: Runtime) -> bool:
    """Trains the model. Returns True if the run reached its last step, and False if SIGTERM stopped it."""
    config, settings = runtime.config, runtime.config.train
    report = Report(config, runtime.hosts)
    data = load_data(config)
    checkpoints = Checkpoints(config, runtime, identity_of(config, data))
    model = runtime.build_model(data.vocab_size)
    optimizer = make_optimizer(model, runtime)
    start = checkpoints.resume(tensors_of(model, optimizer))
    set_steps_done(optimizer, start.step, runtime)

    report.say(f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {runtime}")
    report.say(f"{data.rows.store.size:,} tokens to train on, and {data.held_out.store.size:,} held out")
    if start.step:
        report.say(f"Resuming after step {start.step} of {settings.steps}, from {checkpoints.location}")

    rows_read = start.rows
    with report.running(start.step), _noting_sigterm() as sigterm:
        for step in range(start.step + 1, settings.steps + 1):
            parts = read_parts(data.rows, rows_read, runtime)
            targets = data.rows.count_targets(rows_read, settings.batch_size)
            rows_read += settings.batch_size
            lr = prepare_update(optimizer, step, runtime)
            loss, grad_norm = train_step(model, optimizer, parts, targets, runtime)
            runtime.launch()
            report.add_step(step, targets, loss=loss, grad_norm=grad_norm, lr=lr)

            last = step == settings.steps
            if data.held_out.store.size and (step % settings.eval_every == 0 or last):
                report.add_validation(lambda: evaluate(model, data.held_out, runtime))
            stopping, every = runtime.hosts.any(sigterm.is_set()), settings.checkpoint_every
            if stopping or (every and step % every == 0) or (last and (every or start.step)):
                report.flush()  # raises if the loss is not finite
                checkpoints.save(Progress(step, rows_read), tensors_of(model, optimizer))
            if stopping:
                report.say(f"Stopped by SIGTERM, and saved step {step}. The same command resumes.")
                return False
    report.summarize()
    if config.sample.tokens and data.tokenizer is not None:
        report.add_sample(generate(model, data.tokenizer, runtime))
    return True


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
