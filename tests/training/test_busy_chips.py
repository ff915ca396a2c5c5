"""Neither a slow store nor the reading of a batch holds a step up."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from runs import FIXED, RUN, in_a_process, losses, on_call

from megattn.checkpoint import transfer
from megattn.cli import main
from megattn.common import locks
from megattn.common.prefetch import read_ahead
from megattn.training import loop

pytestmark = pytest.mark.usefixtures("no_chart")
STORE = "train.checkpoint_dir=distant://checkpoints"
REQUESTS = ("open", "cat_file", "pipe_file", "ls", "mv", "rm", "rm_file", "exists", "makedirs")


class Distant(DirFileSystem):
    """The working directory as a bucket. Each request first calls `before`."""

    protocol, cachable = "distant", False
    before = staticmethod(lambda request, path: None)

    def __init__(self, **_):
        super().__init__(os.getcwd(), fsspec.filesystem("file"))

    def __getattribute__(self, name):
        member = super().__getattribute__(name)
        if name not in REQUESTS:
            return member
        return lambda path, *args, **kwargs: Distant.before(name, path) or member(path, *args, **kwargs)


fsspec.register_implementation("distant", Distant, clobber=True)


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("step-*/index.json"))


def held_until_step(number, patch):
    """Returns a `before` that holds the shards of step 2 back until a later step begins."""
    reached, train_step, steps = threading.Event(), loop.train_step, []

    def counted(*arguments):
        steps.append(None)
        if len(steps) == number:
            reached.set()
        return train_step(*arguments)

    def before(request, path):
        if "step-00000002/shard" in path:
            assert reached.wait(60), "the steps waited for the save"

    patch(loop, "train_step", counted)
    return before


def test_steps_go_on_during_a_save_and_do_not_change_what_it_writes(run, whole, monkeypatch):
    monkeypatch.setattr(Distant, "before", held_until_step(4, monkeypatch.setattr))
    assert run(*RUN, STORE, "train.keep_checkpoints=3") == 0
    assert run(*RUN, "output_dir=plain", "train.keep_checkpoints=3", "train.save_in_background=false") == 0
    assert losses(Path("out")) == losses(Path("plain")) == whole
    got, want = (Path(root, "checkpoints/step-00000002/shard-00000.bin").read_bytes() for root in (".", "plain"))
    assert got == want


@pytest.mark.parametrize(("background", "waits"), [(True, False), (False, True)])
def test_between_steps_the_loop_asks_nothing_of_the_store(run, monkeypatch, background, waits):
    log, train_step = [], loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *arguments: log.append("step") or train_step(*arguments))
    monkeypatch.setattr(Distant, "before", lambda *_: log.append(threading.current_thread().name))
    assert run(*RUN, STORE, f"train.save_in_background={background}") == 0
    steps = [place for place, entry in enumerate(log) if entry == "step"]
    assert ("MainThread" in log[steps[0] : steps[-1]]) == waits


def test_transfers_run_side_by_side_in_both_directions(run, whole, stop_at, monkeypatch):
    def meeting(wanted):
        barrier, arrived = threading.Barrier(4, timeout=60), []

        def before(request, path):
            if request == wanted and "shard" in path and len(arrived) < 4:
                arrived.append(path)
                barrier.wait()

        monkeypatch.setattr(Distant, "before", before)
        return arrived

    monkeypatch.setattr(transfer, "_LEAST_FILE_BYTES", 1)
    written = meeting("open")
    stop_at(1, STORE)
    read = meeting("cat_file")
    assert run(*RUN, STORE) == 0
    assert len(set(written)) == len(read) == 4 and losses(Path("out")) == whole
    assert sorted(os.listdir("checkpoints")) == ["step-00000004", "step-00000006"]


def train_until_killed_during_a_save():
    writing, train_step, steps = threading.Event(), loop.train_step, []

    def before(request, path):
        if "step-00000004/shard" in path:
            writing.set()
            time.sleep(60)

    def step(*arguments):
        steps.append(None)
        if len(steps) == 6 and writing.wait(60):
            os.kill(os.getpid(), signal.SIGKILL)
        return train_step(*arguments)

    Distant.before, loop.train_step = before, step
    main(["train", "tiny", *FIXED, *RUN, STORE, "train.keep_checkpoints=1"])


def test_a_kill_during_a_background_save_loses_no_earlier_checkpoint(run, whole, monkeypatch):
    assert in_a_process(train_until_killed_during_a_save) == -signal.SIGKILL
    assert steps_in("checkpoints") == [2] and Path("checkpoints/step-00000004").exists()
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0)
    assert run(*RUN, STORE) == 0
    assert losses(Path("out")) == whole


class HttpError(Exception):
    """Like gcsfs's, it is no OSError."""


def failing(monkeypatch, wanted, part, error):
    def before(request, path):
        if request == wanted and part in path:
            raise error

    monkeypatch.setattr(Distant, "before", before)


def test_a_failed_background_save_stops_the_run_at_the_next_step(run, monkeypatch, capsys):
    failing(monkeypatch, "open", "step-00000008/shard", HttpError("Service Unavailable, 503"))
    on_call(loop, "train_step", 9, lambda *_: None, monkeypatch.setattr)
    assert run(*RUN, STORE, "train.steps=20", "train.checkpoint_every=4") == 1
    message = "was not saved (HttpError: Service Unavailable, 503); the same command resumes from step 4"
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert os.listdir("checkpoints") == ["step-00000004"] and losses(Path("out"))[0][-1] <= 9


@pytest.mark.parametrize("error", [HttpError("Invalid Credentials, 401"), ValueError("Bad Request: invalid, 400")])
@pytest.mark.parametrize(("wanted", "part"), [("pipe_file", "lease"), ("cat_file", "4/index"), ("cat_file", "4/shard")])
def test_a_store_that_fails_is_named_and_not_taken_for_damage(run, stop_at, monkeypatch, capsys, error, wanted, part):
    stop_at(4, STORE)
    failing(monkeypatch, wanted, part, error)
    assert run(*RUN, STORE) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert str(error) in last_line and "checkpoints" in last_line and "damaged" not in last_line
    assert sorted(os.listdir("checkpoints")) == ["step-00000002", "step-00000004"]


def test_data_in_a_store_that_fails_is_named(run, monkeypatch, capsys):
    failing(monkeypatch, "open", "varied", HttpError("Too Many Requests, 429"))
    assert run("data.path=distant://varied.jsonl") == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "varied.jsonl" in last_line and "Too Many Requests" in last_line


@pytest.mark.parametrize(("space", "fix"), [("hbm", "model.recompute=true"), ("vmem", "model.attention.tiling")])
def test_the_tpu_compilers_lack_of_memory_is_worded(run, monkeypatch, capsys, space, fix):
    def compile_(_):
        raise ValueError(f"XLA:TPU compile permanent error. Ran out of memory in memory space {space}.\nLargest:")

    on_call(loop.Runtime, "launch", 2, compile_, monkeypatch.setattr)
    assert run() == 1
    assert fix in capsys.readouterr().err.splitlines()[-1]


def test_the_next_batch_is_read_during_a_step(run, monkeypatch):
    read, read_microbatches = {}, loop.read_microbatches

    def reading(rows, first, runtime):
        read.setdefault(first, threading.Event()).set()
        return read_microbatches(rows, first, runtime)

    def in_step_two(*_):
        assert read.setdefault(4, threading.Event()).wait(60)

    monkeypatch.setattr(loop, "read_microbatches", reading)
    on_call(loop, "train_step", 2, in_step_two, monkeypatch.setattr)
    assert run(*RUN) == 0
    assert sorted(read) == [0, 2, 4, 6, 8, 10]


def test_reading_ahead_keeps_the_order_the_room_and_an_errors_place():
    drawn = []

    def sizes():
        for size in (3, 3, 9, 1, 0, 1):
            drawn.append(size)
            yield size

    with read_ahead(lambda size: 9 // size, sizes(), threads=2, room=6, size=int) as results:
        assert (next(results), drawn) == (3, [3, 3, 9])
        assert [next(results) for _ in range(3)] == [3, 1, 9]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_a_trace_holds_the_chosen_steps_alone(run, whole, stop_at, capsys):
    def updates(step):
        (file,) = Path(f"out/profile/from-step-{step}").iterdir()
        return sum(
            event["name"] == "Optimizer.step#AdamW.step" for event in json.loads(file.read_text())["traceEvents"]
        )

    stop_at(3, "train.profile_steps=[2,5]")
    assert run(*RUN, "train.profile_steps=[2,5]") == 0
    assert (updates(2), updates(4), losses(Path("out"))) == (2, 2, whole)
    assert run(*RUN, "train.profile_steps=[2,5]") == 0
    assert "No trace is recorded" in capsys.readouterr().out
    assert run(*RUN, "train.profile_steps=[5,7]") == 1
    assert "train.profile_steps is [5, 7]" in capsys.readouterr().err
