"""The trainer and the layer on virtual XLA devices. SPMD mode is process-wide, so each test starts a process."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from megattn.cli import main

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs the xla extra")
PROBE = str(Path(__file__).with_name("xla_probe.py"))


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def assert_same_as_on_the_cpu(folder, overrides):
    assert main(["train", "tiny", *overrides, "device=cpu", "sample.tokens=0", f"output_dir={folder}/cpu"]) == 0
    cpu, xla = ((folder / name / "metrics.jsonl").read_text().splitlines() for name in ("cpu", "xla"))
    for want, got in zip(map(json.loads, cpu), map(json.loads, xla), strict=True):
        for key in ("step", "loss", "grad_norm", "val_loss"):
            assert got.get(key) == pytest.approx(want.get(key), abs=2e-3), (key, want, got)


def test_pallas_on_a_data_and_tensor_mesh_gives_the_cpu_losses(tmp_path):
    mesh = ["device=xla", "mesh.data=2", "mesh.tensor=2", "model.attention.backend=pallas"]
    shared = ["train.steps=5", "train.eval_batches=1"]
    output = run("-m", "megattn", "train", "tiny", *shared, *mesh, "sample.tokens=4", f"output_dir={tmp_path}/xla")
    assert "data=2 fsdp=1 tensor=2" in output
    assert_same_as_on_the_cpu(tmp_path, shared)


def test_fsdp_shards_weights_and_optimiser_and_stops_compiling(tmp_path):
    shared = [
        *("model.num_layers=1", "model.attention.add_bias_linear=true", "model.attention.learnable_sinks=true"),
        *("data.seq_length=128", "train.steps=7", "train.accumulation_steps=2", "train.eval_batches=1"),
        *("train.warmup_steps=2", "train.final_lr_fraction=0"),  # the last rate is 0
    ]
    mesh = ["device=xla", "mesh.fsdp=2", "mesh.tensor=2", "model.attention.backend=pallas", "sample.tokens=0"]
    seen = json.loads(run(PROBE, "train", *shared, *mesh, f"output_dir={tmp_path}/xla").splitlines()[-1])
    assert_same_as_on_the_cpu(tmp_path, shared)
    assert seen["compiles"][0] > 0
    assert seen["compiles"][2:] == [seen["compiles"][1]] * 5  # step 1 also makes the optimiser's state
    for name, shape in {
        "blocks.0.attention.linear_qkv.weight": [128, 64],
        "blocks.0.attention.linear_qkv.bias": [128],
        "blocks.0.attention.linear_proj.weight": [64, 64],
        "blocks.0.up.weight": [192, 64],
        "blocks.0.down.weight": [64, 192],
        "embedding.weight": [129, 64],
    }.items():
        assert seen["shards"][name] == [shape] * 3, name
    assert seen["fallbacks"] == []


def test_the_layer_derives_positions_on_the_device_and_shards_like_megatron():
    seen = json.loads(run(PROBE, "layer").splitlines()[-1])
    assert seen["error"] < 1e-4
    assert seen["compiles"][0] == seen["compiles"][-1] > 0
    assert seen["fallbacks"] == []
    assert seen["shards"] == {"linear_qkv.weight": [64, 64], "linear_proj.weight": [64, 32]}
