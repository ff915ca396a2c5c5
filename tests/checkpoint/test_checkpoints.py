"""A run that is stopped in any way, and started again, must equal the run that was never stopped."""

import json
import os
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path

import fsspec
import pytest
from runs import FIXED, RUN, column, contents, in_a_process, losses, on_call, saved

from megattn.checkpoint import storage
from megattn.cli import main
from megattn.training import loop

STORED = Path(__file__).parents[1] / "compatibility/format_1"


def train_until_killed(place, number):
    places = {
        "step": (loop, "train_step"),
        "tensor": (storage.zlib, "crc32"),
        "index": (fsspec.implementations.local.LocalFileSystem, "mv"),
        "marking": (storage.Folder, "create"),
        "removing a file": (fsspec.implementations.local.LocalFileSystem, "rm_file"),
        "removing the folder": (fsspec.implementations.local.LocalFileSystem, "rm"),
    }
    on_call(*places[place], number, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    main(["train", "tiny", *FIXED, *RUN])


@pytest.mark.parametrize(
    ("place", "number", "left"),
    [
        *[("step", step, [2, 4][: (step - 1) // 2]) for step in range(1, 7)],
        ("marking", 1, []),
        ("tensor", 30, []),
        ("tensor", 100, [2]),
        ("index", 2, [2]),
        ("index", 4, [2, 4, 6]),  # pruning begins by renaming the index
        ("removing a file", 2, [4, 6]),
        ("removing a file", 3, [4, 6]),
        ("removing the folder", 1, [4, 6]),
    ],
)
def test_sigkill_at_any_point_loses_nothing(run, whole, tmp_path, place, number, left):
    assert in_a_process(train_until_killed, place, number) == -signal.SIGKILL
    assert saved(tmp_path / "out") == left
    assert run(*RUN) == 0
    assert losses(tmp_path / "out") == whole
    assert run(*RUN, "train.steps=7") == 0  # a later save clears away whatever the kill left
    assert sorted(os.listdir(tmp_path / "out/checkpoints")) == ["step-00000006", "step-00000007"]


def test_sigterm_saves_the_step_in_progress(run, whole, stop_at, tmp_path):
    stop_at(3, "train.checkpoint_every=null")
    assert saved(tmp_path / "out") == [3]
    with (tmp_path / "out/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert run(*RUN, "train.checkpoint_every=null") == 0
    assert (losses(tmp_path / "out"), saved(tmp_path / "out")) == (whole, [3, 6])
    assert run(*RUN) == 0  # with nothing left to do
    assert losses(tmp_path / "out") == whole


def test_a_url_resumes_on_a_machine_that_has_nothing_else(run, whole, stop_at, tmp_path):
    url = f"train.checkpoint_dir=memory://{tmp_path.name}"
    stop_at(5, url)
    shutil.rmtree(tmp_path / "out")
    assert run(*RUN, url) == 0
    assert losses(tmp_path / "out") == [values[5:] for values in whole]
    assert len(fsspec.filesystem("memory").ls(tmp_path.name)) == 2


def train_on_a_full_disk():
    """The kernel refuses to grow a file past this limit, as it does when the disk is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with open("stderr.txt", "w") as sys.stderr:
        sys.exit(main(["train", "tiny", *FIXED, *RUN]))


def test_a_full_disk_leaves_the_earlier_checkpoint(run, whole, stop_at, tmp_path):
    stop_at(2, "train.keep_checkpoints=1")
    assert in_a_process(train_on_a_full_disk) == 1
    message = (tmp_path / "stderr.txt").read_text().splitlines()[-1]
    assert "step-00000004 was not saved ([Errno 27] File too large); the same command resumes from step 2" in message
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-00000002"]
    assert run(*RUN) == 0
    assert losses(tmp_path / "out") == whole


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("shard-00000.bin", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "fails its checksum"),
        ("shard-00000.bin", lambda data: data[:-1], "is cut short"),
        ("shard-00000.bin", None, "is missing"),
        ("index.json", lambda data: data.replace(b'"rows": 8', b'"rows": 9'), "fails its checksum"),
        ("index.json", None, "is missing"),
        ("index.json", lambda data: b"", "is not readable"),
        ("index.json", lambda data: data[:500], "is not readable"),
        ("index.json", lambda data: b'{"version": 1e999}', "is not readable"),
        ("index.json", lambda data: pickle.dumps(Payload()), "is not readable"),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way(run, whole, stop_at, tmp_path, capsys, name, change, message):
    stop_at(4)
    path = tmp_path / "out/checkpoints/step-00000004" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    path.with_name(".metadata").write_bytes(pickle.dumps(Payload()))  # what torch's own reader would unpickle
    damaged = contents(path.parent)
    assert run(*RUN) == 0
    output = capsys.readouterr()
    assert f"step-00000004: {name} {message}" in output.err
    assert "Resuming after step 2" in output.out
    assert losses(tmp_path / "out") == whole
    assert not (tmp_path / "ran").exists()
    assert contents(tmp_path / "out/checkpoints/step-00000004.skipped-1") == damaged


def test_what_cannot_resume_is_refused_and_left_alone(run, stop_at, tmp_path, capsys):
    def check_refusal(message, *overrides):
        before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
        assert run(*RUN, *overrides) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == before

    stop_at(2)
    check_refusal("seed was 0, not 1", "seed=1")
    check_refusal("model.attention.softcap was 30.0, not 5.0", "model.attention.softcap=5")
    check_refusal("model.layer_pattern.0.window_size was [63, 0]", "model.layer_pattern.0.window_size=[3,0]")
    check_refusal("data.path was", "data.path=text.jsonl")
    check_refusal("past train.steps 1", "train.steps=1")
    check_refusal("nowhere://x cannot be opened", "train.checkpoint_dir=nowhere://x")
    check_refusal("cannot be written to text.jsonl/x", "train.checkpoint_dir=text.jsonl/x")
    index = tmp_path / "out/checkpoints/step-00000002/index.json"
    index.write_text(json.dumps({"version": 2}))
    check_refusal("has format version 2, but this megattn reads up to 1")
    index.write_text("")
    check_refusal("every checkpoint in out/checkpoints is damaged")


def test_a_stored_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    """Never rewrite these files: every release must open them. `losses.json` is from the run that was not stopped."""
    shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    assert main(["train", "run.yaml"]) == 0
    assert column(Path("out"), "step") == [3, 4, 5]
    assert column(Path("out"), "loss") == pytest.approx(json.loads(Path("losses.json").read_text())[2:], rel=1e-5)


def test_the_documented_reader_reads_the_weights(run, tmp_path, monkeypatch):
    page, names, models = Path(__file__).parents[2] / "docs/training.md", {}, []
    exec(page.read_text().split("```python")[1].split("```")[0], names)
    on_call(loop, "train_step", 1, lambda model, *_: models.append(model), monkeypatch.setattr)
    assert run(*RUN) == 0
    for name, weight in models[0].named_parameters():
        assert (names["read_tensor"]("out/checkpoints/step-00000006", f"model.{name}") == weight.detach().numpy()).all()
