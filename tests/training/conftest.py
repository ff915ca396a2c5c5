import pytest

from megattn.cli import main

from .runs import FIXED, write_corpora


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a small model and corpus, and returns its exit code."""
    monkeypatch.chdir(tmp_path)
    write_corpora(tmp_path)
    return lambda *overrides: main(["train", "tiny", *FIXED, *overrides])
