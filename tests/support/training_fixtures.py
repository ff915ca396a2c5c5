"""Fixtures that run `megattn train` on a small model."""

import os
import signal

import pytest
from runs import FIXED, RUN, TUNE, losses, on_call, write_corpora

from megattn.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a small model and corpus, and returns its exit code."""
    monkeypatch.chdir(tmp_path)
    write_corpora(tmp_path)
    return lambda *overrides: main(["train", "tiny", *FIXED, *overrides])


@pytest.fixture
def tune(run):
    """Like `run`, from a small Hugging Face model in the folder `base`."""
    from published_models import publish

    publish("base")
    return lambda *overrides: main(["train", "tiny", *TUNE, "model.init_from=base", *overrides])


@pytest.fixture
def no_chart(monkeypatch):
    """Drawing loss.png takes longer than the rest of a small run."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: open(path, "wb").close())


@pytest.fixture
def whole(run, tmp_path):
    assert run(*RUN, "output_dir=whole") == 0
    return losses(tmp_path / "whole")


@pytest.fixture
def stop_at(run, monkeypatch):
    from megattn.training import loop

    def stop(step, *overrides):
        with monkeypatch.context() as patch:
            on_call(loop, "train_step", step, lambda *_: os.kill(os.getpid(), signal.SIGTERM), patch.setattr)
            assert run(*RUN, *overrides) == 143

    return stop


@pytest.fixture
def by_class(run, no_chart):
    """Like `run`, for the model in the folder `stock`."""
    from classes import KEYS

    return lambda *overrides: main(["train", "tiny", *KEYS, "model.init_from=stock", *overrides])
