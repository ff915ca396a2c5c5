"""A run never starts over, or deletes anything, because it failed to understand a folder."""

import errno
import re
import shutil
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from runs import RUN, column, contents, losses, saved

FOLDER = Path("out/checkpoints")
SECOND, FOURTH = FOLDER / "step-00000002", FOLDER / "step-00000004"


def remove(pattern):
    for path in FOLDER.glob(pattern):
        path.unlink()


def rename(name, without=None):
    shutil.rmtree(SECOND)
    if without:
        (FOURTH / without).unlink()
    FOURTH.rename(FOLDER / name)


def replace_with(name):
    for folder in (SECOND, FOURTH):
        shutil.rmtree(folder)
    (FOLDER / name).parent.mkdir(exist_ok=True)
    (FOLDER / name).write_text("the user's")


def link(path, target, move=False):
    path.rename(path.parent / target) if move else shutil.rmtree(path)
    path.symlink_to(target)


CASES = {
    "no indexes": (lambda: remove("*/index.json"), [], "step-00000004: index.json is missing"),
    "no shards": (lambda: remove("*/shard-*"), [], "step-00000004: shard-00000.bin is missing"),
    "one step": (None, [f"train.checkpoint_dir={FOURTH}"], "names a single checkpoint"),
    "one step, with a slash": (None, [f"train.checkpoint_dir={FOURTH}/"], "names a single checkpoint"),
    "a pruned step": (None, [f"train.checkpoint_dir={FOLDER}/step-00000001"], "names a single checkpoint"),
    "one renamed step": (lambda: rename("best"), [f"train.checkpoint_dir={FOLDER}/best"], "names a single checkpoint"),
    "an index": (None, [f"train.checkpoint_dir={FOURTH}/index.json"], "cannot be written"),
    "a step as the output": (None, [f"output_dir={FOURTH}"], "names a single checkpoint"),
    "the steps as the output": (None, [f"output_dir={FOLDER}"], "holds checkpoints itself"),
    "the run's folder": (None, ["train.checkpoint_dir=out"], "/out/checkpoints; to start anew"),
    "a folder of runs": (None, ["train.checkpoint_dir=."], "/out/checkpoints; to start anew"),
    "a linked folder": (lambda: link(FOLDER, "../disk", True), ["train.checkpoint_dir=out"], "/out/checkpoints; to"),
    "renamed": (lambda: rename("best"), [], "rename it to step-00000004"),
    "without its zeros": (lambda: rename("step-4"), [], "rename it to step-00000004"),
    "renumbered": (lambda: rename("step-00000001"), [], "its name must be step-00000004"),
    "renamed and no index": (lambda: rename("best", "index.json"), [], "best looks like a checkpoint"),
    "packed": (lambda: replace_with("step-00000004.tar.gz"), [], "step-00000004.tar.gz looks like a checkpoint"),
    "another trainer's": (lambda: replace_with("iter_0000100/model_optim_rng.pt"), [], "iter_0000100 looks like"),
    "another format": (lambda: replace_with("step-00000004/.metadata"), [], "index.json is missing"),
    "a file": (lambda: replace_with("step-00000004"), [], "index.json is missing"),
    "a newer format": (lambda: (FOURTH / "index.json").write_text('{"version": 2}'), [], "has format version 2"),
    "steps on a lost disk": (lambda: [link(x, "gone") for x in (SECOND, FOURTH)], [], "is damaged"),
    "a lost disk": (lambda: link(FOLDER, "gone"), ["train.checkpoint_every=null"], "cannot be written"),
}


@pytest.mark.parametrize(("change", "overrides", "message"), CASES.values(), ids=CASES)
def test_a_folder_that_is_not_understood_is_refused_and_left_alone(run, stop_at, capsys, change, overrides, message):
    stop_at(4)
    change and change()
    before = contents(Path())
    assert run(*RUN, *overrides) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert contents(Path()) == before


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(run, stop_at, capsys, monkeypatch):
    def refuse(_, path, **__):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    stop_at(4)
    monkeypatch.setattr(LocalFileSystem, "ls", refuse)
    assert run(*RUN) == 1
    assert "out/checkpoints could not be read" in capsys.readouterr().err.splitlines()[-1]
    assert saved(Path("out")) == [2, 4]


@pytest.mark.parametrize("wrong", ["", "/run/step-00000004"])
def test_the_advice_for_a_bucket_leads_to_its_checkpoints(run, whole, stop_at, tmp_path, capsys, wrong):
    stop_at(4, f"train.checkpoint_dir=memory://{tmp_path.name}/run")
    assert run(*RUN, f"train.checkpoint_dir=memory://{tmp_path.name}{wrong}") == 1
    assert run(*RUN, re.search(r"train\.checkpoint_dir=[^;]+", capsys.readouterr().err)[0]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out and losses(Path("out")) == whole


def test_pruning_removes_only_the_runs_own_files(run, whole, stop_at):
    stop_at(1, "seed=1", "output_dir=other")
    stop_at(3, "output_dir=parent")
    stop_at(4)
    shutil.copytree("other/checkpoints/step-00000001", FOLDER / "step-00000001")
    shutil.copytree(FOURTH, FOLDER / "best")
    (FOLDER / "step-00000003").symlink_to("../../parent/checkpoints/step-00000003")
    (SECOND / "index.json").unlink()
    for path in (FOLDER / "notes.txt", FOURTH / "export.safetensors"):
        path.write_text("the user's")
    before, parent = contents(FOLDER), contents(Path("parent"))
    assert run(*RUN, "train.keep_checkpoints=1") == 0
    assert losses(Path("out")) == whole and contents(Path("parent")) == parent
    gone = {str(path) for path, content in before.items() if contents(FOLDER).get(path) != content}
    assert gone == {"step-00000004/index.json", "step-00000004/shard-00000.bin"}


def test_a_newer_checkpoint_under_another_name_is_named_and_kept(run, whole, stop_at, capsys):
    stop_at(4)
    before = contents(FOURTH.rename(FOLDER / "best"))
    assert run(*RUN) == 0
    assert "best, because its name is not step-00000004" in capsys.readouterr().err
    assert losses(Path("out")) == whole and contents(FOLDER / "best") == before


def test_files_that_are_no_checkpoints_do_not_stop_a_new_run(run, whole):
    Path("out/data").mkdir(parents=True)
    for name in ("notes.txt", ".DS_Store", "index.json", "data/shard-00000.bin", "data/shard-00000.idx"):
        Path("out", name).write_text("the user's")
    assert run(*RUN, "train.checkpoint_dir=out") == 0
    assert losses(Path("out")) == whole and Path("out/index.json").read_text() == "the user's"


def test_resuming_into_another_runs_output_keeps_its_metrics(run, stop_at):
    stop_at(2, "output_dir=first")
    assert run(*RUN, "seed=1") == 0
    with Path("out/metrics.jsonl").open("a") as file:
        file.write('["no record"]\n{"note": 1}\n')
    before = Path("out/metrics.jsonl").read_bytes()
    assert run(*RUN, "train.checkpoint_dir=first/checkpoints") == 0
    assert Path("out/earlier/1/metrics.jsonl").read_bytes() == before
    assert column(Path("out"), "step") == [3, 4, 5, 6]
