"""Manages a run's checkpoints: which one it resumes from, and which ones it keeps."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch import Tensor
from tqdm import tqdm

from megattn.checkpoint.folder import (
    LAST,
    SETTING,
    START_ANEW,
    Claim,
    Findings,
    Finished,
    check_not_above_default,
    check_nothing_to_resume,
    step_name,
    survey,
)
from megattn.checkpoint.state import Progress, first_change
from megattn.checkpoint.storage import Damaged, Diverged, Folder, Health, Recipe, read_index
from megattn.checkpoint.transfer import Snapshot, load
from megattn.common.errors import InputError, remedy, writing
from megattn.common.files import open_store
from megattn.config.schema import RunConfig
from megattn.parallel.hosts import Hosts

_Planner = Callable[[], Any]  # makes the planner of torch.distributed.checkpoint that suits the run's tensors


class Checkpoints:
    """Saves, loads and prunes the checkpoints of one run. It removes only what it knows to be this run's.

    Every process must make the same calls. Only the first process lists, renames and removes folders.
    While a save runs in the background, only `has_failed` and `wait` may be called.
    """

    def __init__(self, claim: Claim, config: RunConfig, save_planner: _Planner, load_planner: _Planner) -> None:
        self.location = claim.location
        self._claim, self._output_dir, self._hosts, self._settings = claim, config.output_dir, Hosts(), config.train
        self._save_planner, self._load_planner = save_planner, load_planner
        self._saving: Future[None] | None = None
        found = self._hosts.from_first(self._survey)
        self._saved, self._disposable, self._damaged, self._renamed = found
        self._identity: dict[str, Any] = {}
        self._recipe: Recipe | None = None
        self._tokenizer: bytes | None = None

    @property
    def newest(self) -> Finished | None:
        """The checkpoint that a resume would try first. After `resume`, that is the one that it loaded."""
        return next(reversed([saved for saved in self._saved if not saved.is_ruined] or self._saved), None)

    @property
    def last_good(self) -> Finished | None:
        return next((saved for saved in reversed(self._saved) if saved.is_good), None)

    def packed_tokenizer(self) -> bytes | None:
        """Returns the tokenizer that the run has kept, from the newest checkpoint in which it is intact."""
        return self._hosts.from_first(self._read_tokenizer)

    def keep(self, recipe: Recipe, tokenizer: bytes | None) -> None:
        """Sets what each checkpoint holds beside its tensors."""
        self._recipe, self._tokenizer = recipe, tokenizer

    def resume(self, tensors: dict[str, Tensor], identity: dict[str, Any]) -> Progress:
        """Loads the newest checkpoint that is neither damaged nor ruined into `tensors`, and returns its progress.

        The run starts over only if the folder holds nothing that is, or may have been, a checkpoint.
        """
        self._identity = identity
        while (saved := self.newest) is not None:
            try:
                progress = self._load(saved, tensors)
            except Damaged as damage:
                self._saved.remove(saved)
                self._damaged[saved.step] = str(damage)
            else:
                self._continue_from(saved.step)
                return progress
        if self._damaged:
            raise self._all_damaged(self._damaged)
        return Progress()

    def rate_newest(self, health: Health) -> None:
        """Supplies the health of a resumed checkpoint that recorded none."""
        self._saved[-1] = self._saved[-1]._replace(health=health)

    def save(self, progress: Progress, tensors: dict[str, Tensor], health: Health, *, background: bool = False) -> None:
        """In the background, this returns once the tensors are copied, and `wait` raises any error of the save."""
        snapshot = Snapshot(tensors, self._save_planner(), copy=background)
        if not background:
            self._write(progress, snapshot, health)
            return
        saving = self._saving = Future[None]()

        def write() -> None:
            try:
                self._write(progress, snapshot, health)
            except BaseException as error:
                saving.set_exception(error)
            else:
                saving.set_result(None)

        # Unlike an executor's, a daemon thread lets a second Ctrl-C end the process.
        threading.Thread(target=write, name="megattn-save", daemon=True).start()

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Returns when no save is under way."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _write(self, progress: Progress, snapshot: Snapshot, health: Health) -> None:
        """Older checkpoints are removed only once the new one is complete."""
        step, folder = progress.step, self._folder(progress.step)
        self._hosts.from_first(lambda: self._make_room(step))
        self._write_files(folder, progress, snapshot, health, SETTING)
        finished = Finished(step, self._identity, health, self._recipe)
        self._saved = sorted([*self._saved, finished], key=lambda saved: saved.step)
        self._prune()
        if not health.is_good:
            sign = "are huge" if health.exploded else f"have a loss of {health.loss:.3g}, up from {health.least:.3g}"
            self._warn(f"The run may be diverging: the weights of step {step} {sign}. {self.way_back()}")

    def save_last(self, progress: Progress, tensors: dict[str, Tensor], health: Health) -> Folder:
        """Saves a state from which the same command does not resume. `Report` has moved any earlier one away."""
        output = Folder(*open_store(self._output_dir))
        folder = output.child(LAST).child(step_name(progress.step))
        snapshot = Snapshot(tensors, self._save_planner(), copy=False)
        self._write_files(folder, progress, snapshot, health, "output_dir")
        return folder

    def _write_files(
        self, folder: Folder, progress: Progress, snapshot: Snapshot, health: Health, setting: str
    ) -> None:
        facts = {**progress._asdict(), "run": self._identity, "health": health._asdict()}
        if self._recipe is not None:
            facts["recipe"] = self._recipe.stored()
        try:
            snapshot.write(folder, self._hosts, facts, self._tokenizer)
        except (OSError, Diverged) as error:
            with contextlib.suppress(OSError):
                self._hosts.from_first(folder.remove)
            if isinstance(error, Diverged):
                raise
            kept = f"the same command resumes from step {self.newest.step}" if self.newest else "no earlier one exists"
            raise InputError(
                f"the checkpoint {folder} was not saved ({error}); {kept}: {remedy(error, setting)}"
            ) from None

    def way_back(self) -> str:
        """Says which checkpoint is the last good one, and how to resume from it."""
        if (good := self.last_good) is None:
            return "There is no good checkpoint to go back to."
        later = [step_name(saved.step) for saved in self._saved if saved.step > good.step and not saved.is_ruined]
        how = f"to resume from it, move {' and '.join(later)} away" if later else "the next run resumes from it"
        return f"The last good checkpoint is {self._folder(good.step)}, and is kept; {how}."

    def _survey(self) -> Findings:
        root = self._claim.root
        try:
            found = survey(root)
        except OSError as error:
            raise InputError(f"{self.location} could not be read ({error}): make it readable; {START_ANEW}") from None
        if not found.saved:
            if found.damaged:
                raise self._all_damaged(found.damaged)
            check_nothing_to_resume(root, found)
            if self._settings.checkpoint_dir is None:
                check_not_above_default(Folder(*open_store(self._output_dir)))
        return found

    def _read_tokenizer(self) -> bytes | None:
        damaged = {}
        for saved in reversed(self._saved):
            try:
                return None if saved.recipe is None else saved.recipe.read_tokenizer(self._folder(saved.step))
            except Damaged as damage:
                damaged[saved.step] = str(damage)
        raise self._all_damaged(damaged)

    def _all_damaged(self, damaged: dict[int, str]) -> InputError:
        faults = "; ".join(f"{step_name(step)}: {fault}" for step, fault in sorted(damaged.items())[-3:])
        return InputError(
            f"every checkpoint in {self.location} is damaged ({faults}): restore one from a copy; {START_ANEW}"
        )

    def _load(self, saved: Finished, tensors: dict[str, Tensor]) -> Progress:
        folder = self._folder(saved.step)
        if (change := self._change_since(saved)) is not None:
            raise InputError(f"{folder} is from a run in which {change}: to resume, set it back; {START_ANEW}")
        if saved.step > self._settings.steps:
            raise InputError(f"{folder} is past train.steps {self._settings.steps}: raise that; {START_ANEW}")
        try:
            index = self._hosts.from_first(lambda: read_index(folder))
            load(folder, index, tensors, self._load_planner())
        except OSError as error:
            raise InputError(f"{folder} could not be read ({error}): try again, or make it readable") from None
        return Progress(index["step"], index["rows"], index.get("loss"))

    def _change_since(self, saved: Finished) -> str | None:
        return first_change(saved.run, self._identity)

    def _continue_from(self, step: int) -> None:
        """Names whatever is newer than the resumed step. From here on, other runs' checkpoints are left alone."""
        self._damaged = {later: fault for later, fault in sorted(self._damaged.items()) if later > step}
        for later, fault in self._damaged.items():
            self._warn(f"Skipping the damaged checkpoint {self._folder(later)}: {fault}")
        for name, later in self._renamed.items():
            if later > step:
                self._warn(f"Skipping {self._claim.root.child(name)}, because its name is not {step_name(later)}")
        own = [saved for saved in self._saved if self._change_since(saved) is None]
        self._saved = [saved for saved in own if saved.step <= step]
        for saved in own[len(self._saved) :]:
            self._warn(f"Skipping {self._folder(saved.step)}, because the run had diverged by then")
            self._disposable.add(saved.step)

    def _make_room(self, step: int) -> None:
        """Frees the step's name, and moves the damaged checkpoints that were skipped out of the run's way."""
        self._claim.confirm()
        with writing(self.location, SETTING):
            if step in self._disposable:
                self._remove(step)
            root = self._claim.root
            names = root.names()
            for name in sorted({step_name(each) for each in (step, *self._damaged)}.intersection(names)):
                aside = next(free for n in itertools.count(1) if (free := f"{name}.skipped-{n}") not in names)
                root.fs.mv(root.file(name), root.file(aside), recursive=True)
                self._warn(f"Renamed {root.child(name)} to {aside}")
        self._disposable.discard(step)
        self._damaged.clear()

    def _prune(self) -> None:
        kept = [*self._saved[-self._settings.keep_checkpoints :], self.last_good]
        steps = self._disposable | {saved.step for saved in self._saved if saved not in kept}
        self._saved, self._disposable = [saved for saved in self._saved if saved in kept], set()

        def remove_all() -> None:
            self._claim.confirm()
            with writing(self.location, SETTING):
                for step in sorted(steps):
                    self._remove(step)

        self._hosts.from_first(remove_all)

    def _remove(self, step: int) -> None:
        if not (folder := self._folder(step)).is_link():  # What a link leads to may belong to another run.
            folder.remove()

    def _folder(self, step: int) -> Folder:
        return self._claim.root.child(step_name(step))

    def _warn(self, text: str) -> None:
        if self._hosts.is_first:
            tqdm.write(text, sys.stderr)
