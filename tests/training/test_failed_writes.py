"""A write that fails names its path and the fix."""

import errno
import resource
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from runs import FIXED, in_a_process

from megattn.cli import main


def train_with_small_files(limit, *overrides):
    """The kernel refuses to grow a file past this limit, as it does when the disk is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with open("stderr.txt", "w") as sys.stderr:
        sys.exit(main(["train", "tiny", *FIXED, "data.cache_dir=scratch", *overrides]))


@pytest.mark.parametrize(
    ("limit", "overrides", "path", "setting"),
    [
        (1000, [], "scratch", "data.cache_dir"),
        (1000, ["data.path=short.txt"], "out/resolved.yaml", "output_dir"),
        (4000, ["data.path=short.txt", "train.steps=40"], "out/metrics.jsonl", "output_dir"),
        (4000, ["data.path=short.txt", "train.checkpoint_dir=memory://full"], "out/loss.png", "output_dir"),
    ],
)
def test_a_full_disk(run, limit, overrides, path, setting):
    Path("scratch").mkdir()
    Path("short.txt").write_text("a few words")
    assert in_a_process(train_with_small_files, limit, *overrides) == 1
    fix = f"free some space there, or set {setting} to another folder"
    assert f"{path} could not be written ([Errno 27] File too large): {fix}" in Path("stderr.txt").read_text()


def test_no_permission(run, monkeypatch, capsys):
    """The refusal is a mock, because the tests may run as root."""

    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Figure, "savefig", refuse)
    assert run() == 1
    message = "out/loss.png could not be written ([Errno 13] Permission denied): make sure that you may write there"
    assert message in capsys.readouterr().err
