"""The trainer with `device=tpu`. CPU tensors stand in for the device's, and attention goes through jax_op."""

import json
import os

import pytest
import stand_ins
import torch

from megattn.cli import main
from megattn.common.imports import installed
from megattn.training import runtimes

SMALL = ["model.num_layers=1", "model.attention.hidden_size=32", "data.seq_length=48", "data.path=text.jsonl"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [f"{n} cubed is {n**3}. " * (1 + n % 4) for n in range(150)]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return lambda *overrides: main(["train", "tiny", *SMALL, "train.steps=3", "sample.tokens=0", *overrides])


@pytest.fixture
def chip(monkeypatch):
    monkeypatch.setattr(runtimes, "has_tpu", lambda: True)
    monkeypatch.setattr(runtimes, "_KIND", "cpu")
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.stacks("torch-tpu")
def test_it_gets_a_compile_cache_and_full_float32(train, chip, monkeypatch):
    precisions = []
    monkeypatch.setattr(runtimes, "require_installed", lambda *_: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", precisions.append)
    assert train("device=tpu") == 0
    assert precisions == ["highest"]
    assert os.environ["TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"] == f"{os.environ['MEGATTN_CACHE']}/compiled/float32"


@pytest.mark.libtpu
@pytest.mark.stacks("torch-tpu")
def test_auto_takes_it_and_gives_the_losses_of_the_cpu(train, chip, tmp_path, monkeypatch):
    started, start = [], runtimes._start_torch_tpu
    monkeypatch.setattr(runtimes, "start", lambda *x: started.append(x) or start(*x))
    assert train("device=cpu", "model.attention.backend=reference", "output_dir=want") == 0
    with stand_ins.torch_tpu_on_cpu() as launcher:
        before = launcher.launches
        assert train("device=auto", "model.attention.backend=pallas", "output_dir=got") == 0
    assert len(started) == 1 and launcher.launches >= before + 6
    got, want = (
        [
            row[key]
            for row in map(json.loads, (tmp_path / name / "metrics.jsonl").open())
            for key in ("loss", "grad_norm")
        ]
        for name in ("got", "want")
    )
    assert len(got) == 6 and got == pytest.approx(want, rel=1e-4)


@pytest.mark.libtpu
@pytest.mark.stacks("torch-tpu")
@pytest.mark.parametrize(
    ("override", "ranks", "words"),
    [
        ("mesh.fsdp=4", 1, "start a rank for each with torchrun"),
        ("mesh.fsdp=4", 4, "python -m torch.tpu.distributed"),
        ("model.scan_layers=true", 1, "needs device xla, not tpu"),
    ],
)
def test_refusals(train, chip, override, ranks, words, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert train("device=tpu", "model.num_layers=2", override) == 1
    assert words in capsys.readouterr().err


@pytest.mark.stacks("xla", "torch-tpu")
def test_without_the_package_or_the_chip(train, capsys):
    assert train("device=tpu") == 1
    words = "this machine has no TPU" if installed("torch_tpu") else "needs the torch-tpu extra"
    assert words in capsys.readouterr().err
