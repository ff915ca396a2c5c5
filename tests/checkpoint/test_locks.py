"""A folder that is in use is refused, and a dead run's lock blocks nothing."""

import os
import signal
import socket
import time
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from runs import FIXED, RUN, contents, in_a_process, losses, on_call

from megattn.cli import main
from megattn.common import locks
from megattn.training import loop


class Bucket(DirFileSystem):
    """The working directory behind a file system that has no locks but outlives a process, as a bucket does."""

    protocol, cachable = "pretend", False

    def __init__(self, **_):
        super().__init__(os.getcwd(), fsspec.filesystem("file"))


fsspec.register_implementation("pretend", Bucket, clobber=True)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.02)
    return "train.checkpoint_dir=pretend://bucket"


def second_run(*overrides):
    with open("stderr.txt", "w") as file:
        os.dup2(file.fileno(), 2)
    raise SystemExit(main(["train", "tiny", *FIXED, *RUN, *overrides]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "out is in use by another run: stop that run, or give this one another output_dir"),
        (["train.checkpoint_dir=own"], "out is in use"),
        (["output_dir=own", "train.checkpoint_dir=alias/checkpoints"], "another train.checkpoint_dir"),
    ],
)
def test_a_second_run_is_refused_and_the_first_is_undisturbed(run, whole, monkeypatch, overrides, message):
    def start_another(*_):
        before = contents(Path("out"))
        assert in_a_process(second_run, *overrides) == 1
        assert contents(Path("out")) == before and not Path("own").exists()

    Path("alias").symlink_to("out")
    on_call(loop, "train_step", 4, start_another, monkeypatch.setattr)
    assert run(*RUN) == 0
    assert message in Path("stderr.txt").read_text()
    assert losses(Path("out")) == whole


def test_a_second_run_in_a_bucket_is_refused(run, whole, bucket, monkeypatch, capsys):
    codes = []
    on_call(loop, "train_step", 4, lambda *_: codes.append(run(*RUN, bucket, "output_dir=own")), monkeypatch.setattr)
    assert run(*RUN, bucket) == 0
    assert codes == [1] and "bucket is in use by another run" in capsys.readouterr().err
    assert losses(Path("out")) == whole
    assert sorted(os.listdir("bucket")) == ["step-00000004", "step-00000006"]


def train_elsewhere_until_killed(*overrides):
    socket.gethostname = lambda: "a-preempted-host"
    on_call(loop, "train_step", 4, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    main(["train", "tiny", *FIXED, *RUN, *overrides])


def test_a_run_that_was_killed_on_another_host_resumes_from_its_bucket(run, whole, bucket, monkeypatch):
    assert in_a_process(train_elsewhere_until_killed, bucket) == -signal.SIGKILL
    assert "a-preempted-host" in Path("bucket/.lease.json").read_text()
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0.2)
    assert run(*RUN, bucket, "output_dir=new") == 0
    assert losses(Path("new")) == [values[2:] for values in whole]


def test_a_stalled_run_whose_bucket_was_taken_over_changes_nothing_there(run, bucket, monkeypatch, capsys):
    left = []

    def take_over(*_):
        assert run(*RUN, bucket, "output_dir=new") == 0
        left.append(contents(Path("bucket")))

    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0)
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 1000)
    on_call(loop, "train_step", 4, take_over, monkeypatch.setattr)
    assert run(*RUN, bucket) == 1
    assert "another run has taken over" in capsys.readouterr().err.splitlines()[-1]
    assert [contents(Path("bucket"))] == left


def test_a_lease_outlasts_a_lost_connection(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("the connection is lost")

    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.01)
    fs, file = fsspec.filesystem("memory"), f"/{tmp_path.name}/lease"
    on_call(type(fs), "pipe_file", 2, fail, monkeypatch.setattr)
    with locks.Lease(fs, file, "the bucket", "a setting"):
        first, deadline = fs.cat_file(file), time.monotonic() + 30
        while fs.cat_file(file) == first:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert not fs.exists(file)
