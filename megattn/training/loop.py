"""The training loop, from loading the data to sampling from the trained model."""

from __future__ import annotations

import contextlib
import math
import os
import posixpath
import signal
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from megattn.backends.self_check.hosts import in_step
from megattn.checkpoint.folder import Claim
from megattn.checkpoint.series import Checkpoints
from megattn.checkpoint.state import Progress, identity_of, tensors_of, versions_in
from megattn.checkpoint.storage import Diverged, Health
from megattn.common.errors import InputError, writing
from megattn.common.prefetch import read_ahead
from megattn.data.load import Data, load_data
from megattn.data.rows import Batch
from megattn.models.base import Model
from megattn.training.frozen import frozen_identity, frozen_tensors, objective_of
from megattn.training.metrics import Meter, Work
from megattn.training.objectives import Objective
from megattn.training.optimizer import make_optimizer
from megattn.training.overview import overview
from megattn.training.report import Report
from megattn.training.runtimes.base import Runtime
from megattn.training.sample import generate, prompt_of
from megattn.training.start import Start
from megattn.training.step import (
    check_validation_rows,
    evaluate,
    prepare_update,
    read_microbatches,
    set_steps_done,
    train_step,
    validate,
)

_BATCHES_HELD = 3  # the one in use, and those that are read meanwhile
_ROWS = 8  # The rows are the same on any mesh and with any batch size, so that the losses of a run are comparable.
_HUGE = 10  # a root mean square of the weights, far above that of any model that works


def train(runtime: Runtime) -> int:
    """Trains the model. Returns 0 if the run reached its last step, and else the signal that stopped it."""
    with contextlib.ExitStack() as locks:
        report = Report(runtime.config, runtime.hosts)
        report.lock_folder(locks)
        claim = Claim(runtime.config, runtime.hosts, locks)
        checkpoints = Checkpoints(claim, runtime.config, runtime.save_planner, runtime.load_planner)
        try:
            try:
                return _train(runtime, report, checkpoints, Start(runtime, checkpoints, locks))
            finally:
                checkpoints.wait()
        except Diverged as error:
            raise InputError(f"{error}: lower train.lr, or warm up for longer. {checkpoints.way_back()}") from None


def _train(runtime: Runtime, report: Report, checkpoints: Checkpoints, beginning: Start) -> int:
    config, settings, saved = runtime.config, runtime.config.train, checkpoints.newest
    data = load_data(beginning.config) if saved is None else load_data(beginning.config, *versions_in(saved.run))
    prompt = None if data.tokenizer is None else prompt_of(config, data.tokenizer, config.data.seq_length)
    check_validation_rows(data, runtime)
    beginning.keep_recipe()
    model = runtime.build_model(data.vocab_size, from_pretrained=saved is None)
    optimizer = make_optimizer(model, runtime)
    objective = objective_of(model, runtime, None if saved is None else saved.run)
    frozen, identity = frozen_tensors(model, objective), identity_of(config, data) | frozen_identity(objective)
    start = checkpoints.resume(tensors_of(model, optimizer) | frozen, identity)
    set_steps_done(optimizer, start.step, runtime)

    for line in (*beginning.lines, *overview(model, data, runtime)):
        report.say(line)
    saved = checkpoints.newest
    monitor = Monitor(model, data, objective, None if saved is None else saved.health)
    if saved is not None:
        report.say(f"Resuming after step {start.step} of {settings.steps}, from {checkpoints.location}")
        if saved.health is None:
            checkpoints.rate_newest(monitor.measure(start.step))

    meter, steps = Meter(model, data, runtime), range(start.step + 1, settings.steps + 1)

    resumes = settings.checkpoint_every or settings.checkpoint_dir or saved or config.model.init_from

    def read_batch(step: int) -> tuple[list[Batch[np.ndarray]], Work, int]:
        first = start.rows + (step - steps.start) * settings.batch_size
        return read_microbatches(data.rows, first, runtime), meter.work(first), first + settings.batch_size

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
            microbatches, work, rows_read = batch
            lr = prepare_update(optimizer, step, runtime)
            metrics: dict[str, Tensor] = {}
            loss, grad_norm = train_step(model, optimizer, microbatches, work.targets, runtime, metrics, objective)
            runtime.launch()
            report.add_step(step, work, loss=loss, grad_norm=grad_norm, lr=lr, **metrics)
            monitor.note(step, loss)
            if step == steps.start and (ops := runtime.ops_on_the_host()):
                report.say(f"XLA lacks {', '.join(ops)}, so every step waits while the host computes that")
            profile.after(step, loss)

            last = step == settings.steps
            if data.validation and (step % settings.eval_every == 0 or last):
                report.add_validation(lambda: validate(model, data, objective))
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
            progress = Progress(step, rows_read, loss.item())
            frozen = frozen_tensors(model, objective)
            tensors = tensors_of(model, optimizer) | frozen
            if resumes or received not in (0, signal.SIGINT):
                if health.is_ruined and checkpoints.last_good is None:
                    checkpoints.save(
                        Progress(), _initial_tensors(runtime, data.vocab_size) | frozen, monitor.untrained()
                    )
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


class Monitor:
    """A step's own loss is from before its update, so it cannot say whether that update ruined the weights."""

    def __init__(self, model: Model, data: Data, objective: Objective, health: Health | None) -> None:
        self._model, self._rows, self._objective, self._health = model, data.rows, objective, health
        self._runtime = objective.runtime
        self._guessing = math.log(data.vocab_size)  # the loss of a model that gives all tokens the same chance
        self._first_loss: Tensor | None = None
        self._is_compiled = not self._runtime.compiles

    def note(self, step: int, loss: Tensor) -> None:
        if step == 1:
            self._first_loss = loss

    def untrained(self) -> Health:
        """Returns the health of the initial weights."""
        if self._health is not None:
            loss = self._health.untrained
        else:
            loss = self._guessing if self._first_loss is None else max(self._guessing, self._first_loss.item())
        return Health(loss, loss, loss)

    def measure(self, step: int) -> Health:
        loss = evaluate(self._model, self._rows, self._objective, _ROWS)["loss"]
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} after step {step}")
        before = self._health or self.untrained()
        self._health = Health(loss, min(before.least, loss), before.untrained, self._has_exploded(loss))
        self._is_compiled = True
        return self._health

    def measure_quickly(self, step: int, loss: Tensor) -> Health:
        """Like `measure`, but takes the step's own loss if XLA would first have to compile for minutes."""
        if self._is_compiled:
            return self.measure(step)
        value = loss.item()
        return (self._health or self.untrained())._replace(loss=value, exploded=self._has_exploded(value))

    def _has_exploded(self, loss: float) -> bool:
        """Huge weights overflow in RMSNorm, which then gives zeros. The loss is that of a guess, and looks harmless."""
        if loss < self._guessing - 0.5 and self._objective.frozen is None:
            return False
        weights = [weight.detach() for weight in self._model.parameters()]
        size = self._runtime.norm(weights).item() / math.sqrt(sum(weight.numel() for weight in weights))
        return size > _HUGE * max(1, self._runtime.config.model.init_std)


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields a list to which SIGTERM, SIGHUP and Ctrl-C are added. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        # The terminal or the pipe may be gone, and a write to it would fail before the save.
        for stream in (1, 2) if number == signal.SIGHUP else ():
            if not stat.S_ISREG(os.fstat(stream).st_mode):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    # nohup ignores SIGHUP, and a shell's background job ignores SIGINT.
    heeded = [x for x in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(x) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, *heeded)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Profile(contextlib.ExitStack):
    """Each process writes its own trace. A run that ends early keeps the trace of the steps that it made."""

    def __init__(self, runtime: Runtime, done: int, say: Callable[[str], None]) -> None:
        super().__init__()
        self._runtime, self._say = runtime, say
        first, last = runtime.config.train.profile_steps or (0, 0)
        self._first, self._last = max(first, done + 1), last
        if 0 < last <= done:
            say(f"No trace is recorded, because train.profile_steps ends at step {last}, which is already done")

    def before(self, step: int) -> None:
        if step == self._first <= self._last:
            folder = Path(self._runtime.config.output_dir, "profile", f"from-step-{step}").expanduser()
            with writing(folder, "output_dir"):
                folder.mkdir(parents=True, exist_ok=True)
            self.callback(self._say, f"The profiler's trace is in {folder}")
            self.enter_context(self._runtime.tracing(folder))

    def after(self, step: int, loss: Tensor) -> None:
        if step == self._last:
            loss.item()  # The device runs behind the host.
            self.close()
