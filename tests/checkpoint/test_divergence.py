"""A run that diverges keeps a good checkpoint, says which, and resumes from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import RUN, column, losses, on_call, saved

from megattn.cli import main
from megattn.training import loop

WILD = ["train.lr=1e6", "train.checkpoint_every=1"]


@pytest.mark.parametrize(("place", "message"), [("train_step", "loss is nan at step 4"), ("tensors_of", "not finite")])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(run, whole, tmp_path, capsys, monkeypatch, place, message):
    def spoil(model, *_):
        model.norm.weight.data.fill_(torch.nan)

    with monkeypatch.context() as patch:
        on_call(loop, place, 4 if place == "train_step" else 3, spoil, patch.setattr)
        assert run(*RUN, "train.keep_checkpoints=1") == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert message in last_line and "step-00000002, and is kept; the next run resumes from it" in last_line
    assert saved(tmp_path / "out") == [2]
    assert run(*RUN) == 0
    assert losses(tmp_path / "out") == whole


@pytest.mark.parametrize(("good", "keep", "lr"), [(0, 2, 1e6), (3, 1, 1e6), (0, 1, 100), (3, 2, 100)])
def test_a_huge_learning_rate_leaves_the_checkpoint_from_before_it(run, whole, stop_at, capsys, good, keep, lr):
    """At 100 the loss is huge for several steps. At 1e6 the activations overflow at once, and the loss looks normal."""
    if good:
        stop_at(good)
    assert run(*RUN, *WILD, f"train.lr={lr}", "train.steps=60", f"train.keep_checkpoints={keep}") == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert f"The last good checkpoint is {Path.cwd()}/out/checkpoints/step-{good:08}" in last_line
    wild = column(Path("out"), "loss")
    assert (max(wild) > 1000) == (lr == 100)
    assert saved(Path("out"))[0] == good and len(saved(Path("out"))) <= keep + 1
    assert run(*RUN) == 0
    assert losses(Path("out")) == whole and saved(Path("out")) == [4, 6]
    assert column(Path("out/earlier/1"), "loss") == wild


def test_a_last_step_that_ruins_the_weights_is_noticed(run, whole, stop_at, capsys):
    """Every loss that this run logs is normal, since a step's loss is from before its update."""
    stop_at(4)
    assert run(*RUN, *WILD, "train.steps=5", "train.keep_checkpoints=1", "train.lr=100") == 0
    assert column(Path("out"), "loss") == whole[1][:5]
    assert "The run may be diverging" in capsys.readouterr().err and saved(Path("out")) == [4, 5]
    assert run(*RUN) == 0
    assert losses(Path("out")) == whole


def test_a_setback_keeps_the_good_checkpoint_but_costs_a_resume_nothing(run, capsys, monkeypatch):
    """The model forgets all that it knew, which is no worse than being untrained, and then learns it again."""
    settings = ["train.lr=1e-2", "train.schedule=constant", "train.checkpoint_every=10", "train.keep_checkpoints=1"]
    assert run(*settings, "train.steps=20") == 0
    assert "diverging" not in capsys.readouterr().err and saved(Path("out")) == [20]
    on_call(loop, "train_step", 1, lambda model, *_: model.norm.weight.data.zero_(), monkeypatch.setattr)
    assert run(*settings, "train.steps=22") == 0
    assert "step-00000020, and is kept; to resume from it, move step-00000022 away" in capsys.readouterr().err
    assert saved(Path("out")) == [20, 22]
    assert run(*settings, "train.steps=80") == 0
    assert "Resuming after step 22" in capsys.readouterr().out and saved(Path("out")) == [80]


def test_the_checkpoint_of_an_earlier_release_survives_a_divergence(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format_1", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    assert main(["train", "run.yaml", *WILD, "train.steps=30"]) == 1
    assert main(["train", "run.yaml"]) == 0
    assert column(Path("out"), "loss") == pytest.approx(json.loads(Path("losses.json").read_text())[2:], rel=1e-5)
