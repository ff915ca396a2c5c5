"""Real `torchrun` ranks, which talk through gloo on 127.0.0.1, against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from runs import DPO, FIXED, SELECTORS, TUNE, VARIED, assert_same_metrics, column, write_preferences

RANKS = str(Path(__file__).with_name("ranks_probe.py"))
RUN = [VARIED, "train.steps=4", "train.eval_batches=1", "train.batch_size=4", "train.accumulation_steps=2"]
RUN += ["model.attention.add_bias_linear=true", "model.attention.learnable_sinks=true", "model.init_std=0.1"]
RUN += ["sample.tokens=3", "sample.temperature=0"]


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | loopback)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def assert_same_run(got, want):
    assert_same_metrics(got, want, rel=1e-4)
    assert (got / "sample.txt").read_text() == (want / "sample.txt").read_text()


def test_two_ranks_give_one_processs_losses_and_log_once(run, tmp_path):
    assert run(*RUN, "output_dir=one") == 0
    faster = "model.recompute=true", "model.keep_attention=true", "train.balance_rows=true"
    output = torchrun(2, "-m", "megattn", "train", "tiny", *FIXED, *RUN, "mesh.fsdp=2", *faster)
    assert output.count("Training") == output.count("Sample:") == 1
    assert_same_run(tmp_path / "out", tmp_path / "one")


def test_four_ranks_hand_one_run_from_mesh_to_mesh(run, tmp_path):
    """One rank alone gets SIGTERM in each step, and the next mesh resumes. Rows of 512 are long enough to reorder."""
    settings = [*RUN, "data.seq_length=512", "train.steps=7"]
    meshes = [
        "mesh.tensor=2 mesh.context=2 mesh.sequence_parallel=true train.loss_chunks=2",
        "mesh.fsdp=2 mesh.tensor=2 model.recompute=true model.keep_attention=true model.keep_outputs=true "
        "model.keep_qkv=true model.keep_ffn=true",
        "mesh.data=2 mesh.fsdp=2 train.accumulation_steps=1 train.loss_chunks=4",
        "mesh.tensor=4",  # more than the KV heads
        "mesh.data=2 mesh.context=2",
        "mesh.tensor=2 mesh.context=2 mesh.context_strategy=ring model.recompute=true model.keep_attention=true",
        "mesh.tensor=2 mesh.context=2 mesh.context_strategy=ulysses",
    ]
    assert run(*settings, "output_dir=one") == 0
    torchrun(4, RANKS, "relay", " ".join([*FIXED, *settings]), *meshes)
    assert_same_run(tmp_path / "out", tmp_path / "one")
    shards = list((tmp_path / "out/checkpoints/step-00000006").glob("shard-*"))
    assert len(shards) == 4
    assert max(shard.stat().st_size for shard in shards) < 0.3 * sum(shard.stat().st_size for shard in shards)
    assert run(*settings, "train.steps=8") == 0  # and so does one process
    assert column(tmp_path / "out", "step") == list(range(1, 9))


def test_two_ranks_take_small_chunks_and_a_narrow_residual_stream(run, tmp_path):
    settings = [*RUN, "data.seq_length=1024", "train.steps=2", "train.precision=bfloat16", "sample.tokens=0"]
    settings += ["train.bfloat16_residual=true"]
    assert run(*settings, "output_dir=one") == 0
    torchrun(2, "-m", "megattn", "train", "tiny", *FIXED, *settings, "mesh.context=2", "mesh.context_chunk_size=128")
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=2**-8)


def test_selectors_give_one_processs_losses_on_each_mesh(run, tmp_path):
    settings = [*RUN, SELECTORS, "train.steps=3"]
    meshes = (
        "mesh.tensor=2 mesh.context=2 mesh.sequence_parallel=true",
        "mesh.fsdp=2 mesh.context=2 model.recompute=true",
    )
    assert run(*settings, "output_dir=one") == 0
    torchrun(4, RANKS, "relay", " ".join([*FIXED, *settings]), *meshes, "mesh.fsdp=2 mesh.tensor=2")
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-3)


@pytest.mark.stacks("torch-tpu")
def test_compiled_blocks_gather_their_weights_within_the_graph(run, tmp_path):
    settings = [*RUN, "train.steps=2", "data.validation_fraction=0", "model.attention.backend=blockwise"]
    settings += ["model.layer_pattern=[{}]", "sample.tokens=0"]
    assert run(*settings, "output_dir=one") == 0
    meshes = "mesh.fsdp=2 train.loss_chunks=2", "mesh.context=2 model.recompute=true model.keep_attention=true"
    torchrun(2, RANKS, "compiled", " ".join([*FIXED, *settings, "train.compile=true"]), *meshes)
    for number in range(2):
        assert_same_metrics(tmp_path / f"out-{number}", tmp_path / "one", rel=1e-4)


def test_the_layer_on_a_device_mesh_equals_the_plain_layer():
    torchrun(4, RANKS, "layer")


def test_dpo_shares_prompts_on_every_mesh(run, tmp_path):
    write_preferences(tmp_path / "pairs.jsonl")
    settings = [*RUN, *DPO, "data.seq_length=512", "train.steps=3"]
    meshes = [
        "mesh.tensor=2 mesh.context=2 train.loss_chunks=2",
        "mesh.fsdp=2 mesh.context=2 mesh.context_strategy=ring",
    ]
    meshes += ["mesh.data=2 mesh.context=2 mesh.context_strategy=ulysses model.recompute=true"]
    assert run(*settings, "output_dir=one") == 0
    torchrun(4, RANKS, "relay", " ".join([*FIXED, *settings]), *meshes)
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4, abs=1e-5)


def test_a_teacher_shares_frozen_weights_on_every_mesh(tune, tmp_path):
    keys = (
        "model.init_from=base train.distill=0.5 train.freeze=[embedding,head,blocks.0,blocks.*.up] data.seq_length=512"
    )
    keys += " model.layer_changes.1.window_size=[3,0] train.steps=3 train.batch_size=4 train.lr=1e-2"
    meshes = ["mesh.tensor=2 mesh.context=2 train.loss_chunks=2", "mesh.fsdp=4 model.recompute=true"]
    assert tune(*keys.split(), "output_dir=one") == 0
    torchrun(4, RANKS, "relay", " ".join([*TUNE, keys]), *meshes, "mesh.fsdp=2 mesh.tensor=2 train.loss_chunks=2")
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4)


def test_classes_adapters_and_muon_give_one_processs_losses(by_class, tmp_path):
    from classes import KEYS, publish

    cases = {
        "deepseek_v3": (
            "train.optimizer=muon train.qk_clip=0.5 train.balancing_weight=0.1",
            ["mesh.data=2 mesh.fsdp=2 model.recompute=true", "mesh.fsdp=4 train.loss_chunks=2"],
        ),
        "gemma4_text": ("model.lora.rank=2", ["mesh.fsdp=4 model.recompute=true"]),
        "llama": (
            "model.lora.rank=2 train.optimizer=muon",
            ["mesh.tensor=2 mesh.context=2", "mesh.fsdp=2 mesh.tensor=2"],
        ),
        "qwen2": ("train.qk_clip=0.3", ["mesh.fsdp=2 mesh.tensor=2", "mesh.tensor=2 mesh.context=2"]),
    }
    shared, runs = [*KEYS, "train.steps=3", "train.lr=3e-3", "sample.tokens=2", "sample.temperature=0"], []
    for family, (keys, meshes) in cases.items():
        publish(family, family, **{"num_hidden_layers": 4, "global_head_dim": 8} if family == "gemma4_text" else {})
        own = [*shared, *keys.split(), f"model.init_from={family}"]
        assert by_class(*own, f"output_dir=one/{family}") == 0
        runs.append([" ".join([*own, f"output_dir=out/{family}"]), *meshes])
    torchrun(4, RANKS, "relays", json.dumps(runs))
    for family in cases:
        assert_same_run(tmp_path / "out" / family, tmp_path / "one" / family)
