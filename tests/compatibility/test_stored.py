"""What earlier releases stored still opens, and gives the result that it gave then. Never rewrite those files."""

import importlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from stored_samples import HIDDEN, SAMPLES, SINCE_09052F5, TOKENS, one_rank
from transformers import AutoModelForCausalLM

import megattn
from megattn._moved import MOVED
from megattn.cli import main
from megattn.data import cache

HERE, RELEASES = Path(__file__).parent, ("6d2b7b5", "09052f5")
RUNS = {name: run for name, (_, run) in (SAMPLES | SINCE_09052F5).items()}
PICKLES = [(release, path.stem) for release in RELEASES for path in sorted((HERE / release).glob("*.pt"))]


def load(release, name):
    return torch.load(HERE / release / f"{name}.pt", weights_only=False)


def assert_as_then(release, name, got):
    """The stored results are float32 from another processor, so they are held to the usual float32 tolerance."""
    want = torch.from_numpy(np.load(HERE / release / "results.npz")[name]).double()
    oracle.assert_close({name: got}, {name: want}, torch.float32)


def check_sample(release, name):
    """The object is also saved again by this release, since that is what a user's next step would do."""
    sample, again = load(release, name), io.BytesIO()
    torch.save(sample, again)
    for each in (sample, torch.load(io.BytesIO(again.getvalue()), weights_only=False)):
        assert_as_then(release, name, RUNS[name](each))


@pytest.mark.parametrize(("release", "name"), [each for each in PICKLES if not each[1].endswith("mesh")])
def test_a_pickle_gives_the_result_that_it_gave_then(release, name):
    check_sample(release, name)


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_layers_on_both_kinds_of_mesh(release, monkeypatch, spmd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank():
        check_sample(release, "layer_on_a_device_mesh")
    spmd(check_sample, release, "layer_on_an_xla_mesh")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("name", "inputs"), [("swapped_llama", TOKENS), ("swapped_own_models", HIDDEN)])
def test_a_pickled_swap_can_be_reported_and_undone(release, name, inputs):
    model = load(release, name)
    assert any("mask" in layer.overrides for layer in megattn.swap.report(model).layers)
    before = model(inputs)[0]
    assert not torch.allclose(megattn.swap.restore(model)(inputs)[0], before, atol=1e-3)
    assert not [key for module in model.modules() for key in vars(module) if "megattn" in key or key == "forward"]


@pytest.mark.parametrize("old", MOVED)
def test_every_moved_name_leads_somewhere(old):
    path, _, name = old.partition(":")
    module = importlib.import_module(f"megattn.{path}")
    if not name:
        name = next(x for x, value in vars(importlib.import_module(MOVED[old])).items() if callable(value))
    assert callable(getattr(module, name)) and not hasattr(module, "__file__")


def test_a_pickle_opens_in_a_program_that_never_imports_megattn():
    program = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False).config).__module__)"
    printed = subprocess.check_output([sys.executable, "-c", program, HERE / "6d2b7b5/layer.pt"], text=True)
    assert printed.strip() == "megattn.layers.config"


def test_a_saved_swap():
    model = AutoModelForCausalLM.from_pretrained(HERE / "09052f5/saved_swap")
    assert_as_then("09052f5", "saved_swap", RUNS["gpt2_that_never_ran"](model))


def test_an_export_in_megattns_own_class(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(HERE / "09052f5/export", trust_remote_code=True)
    assert_as_then("09052f5", "export", model(TOKENS).logits)


def test_a_run_resumes_from_its_checkpoint_and_its_token_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "09052f5", tmp_path / "stored"))
    monkeypatch.setattr(cache, "encode_all", None)  # Nothing may be tokenized again.
    assert main(["train", "run.yaml", "train.steps=3"]) == 0
    assert_as_then("09052f5", "loss", torch.tensor(json.loads(Path("out/metrics.jsonl").read_text())["loss"]))


def test_a_pickled_model_with_redirected_calls_keeps_its_overrides():
    """It has one layer that calls SDPA and one that calls FlexAttention, both swapped with a window of 2."""
    model, want = torch.load(HERE / "redirect_1/model.pt", weights_only=False), HIDDEN[:, None].double()
    for _ in range(2):
        want = oracle.dense_attention(want, want, want, torch.ones(12, 12).tril().triu(-2).bool())[0]
    oracle.assert_close({"out": model(HIDDEN)}, {"out": want[:, 0]}, torch.float32)


def test_a_run_of_a_class_with_adapters_and_muon_resumes_from_its_checkpoint_alone(tmp_path, monkeypatch):
    """The loss is that of an unbroken run."""
    monkeypatch.chdir(shutil.copytree(HERE / "class_1", tmp_path / "stored"))
    assert main(["train", "run.yaml", "train.steps=3"]) == main(["export", "run", "merged"]) == 0
    assert json.loads(Path("run/metrics.jsonl").read_text())["loss"] == pytest.approx(5.865412, rel=1e-4)


@pytest.mark.parametrize(("name", "loss"), [("dpo", 0.37241119), ("distill", 0.01778011)])
def test_a_run_with_a_frozen_model_resumes_from_its_checkpoint_alone(name, loss, tmp_path, monkeypatch):
    """The losses are those of an unbroken run."""
    monkeypatch.chdir(shutil.copytree(HERE / "frozen_1", tmp_path / "stored"))
    shutil.rmtree("distill" if name == "dpo" else "dpo")
    assert main(["train", f"{name}.yaml", "train.steps=3"]) == 0
    assert json.loads(Path(name, "metrics.jsonl").read_text())["loss"] == pytest.approx(loss, rel=1e-4)
