"""The trainer and the layer on virtual XLA devices. The functions without `test_` run in the SPMD process."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import stand_ins
import torch
from runs import DPO, FIXED, SELECTORS, TUNE, VARIED, assert_same_metrics, column, write_preferences
from self_checks import checking, planted

from megattn import AttentionConfig, Sharding, SparseSelfAttention
from megattn.backends.pallas import bridges
from megattn.checkpoint import open_pretrained
from megattn.cli import main
from megattn.common.errors import InputError
from megattn.core.serialization import deserialize
from megattn.data.tokenizer import load_tokenizer
from megattn.estimator.step.compiler import placed_like, topology_devices
from megattn.hardware import xla_compat
from megattn.layers.selectors import scores
from megattn.training import loop, recompute
from megattn.training.loop import Monitor
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime
from megattn.training.sample import generate, prompt_of

xs = pytest.importorskip("torch_xla.distributed.spmd")
metrics = pytest.importorskip("torch_xla.debug.metrics")
XlaLayout = pytest.importorskip("megattn.parallel.layout.xla").XlaLayout
XlaRuntime = pytest.importorskip("megattn.training.runtimes.xla").XlaRuntime

RUN = [VARIED, "data.validation_fraction=0", "model.layer_pattern=[{window_size: [40, 0]}]", "model.init_std=0.1"]
XLA = ["device=xla", "model.attention.backend=pallas"]


def compile_count():
    return metrics.counter_value("UncachedCompile") or 0


def fallbacks():
    """Operations that ran on the host. `.item()` is how the loss is logged."""
    return [name for name in metrics.executed_fallback_ops() if name != "aten::_local_scalar_dense"]


def shards(tensor):
    tensor.cpu()  # waits for the step that computes it
    return xs.xla_sharding.wrap_as_sharded_tensor(tensor).local_shards


def shard_shape(tensor):
    tensor.cpu()
    return tensor.shape if "replicated" in xla_compat.sharding_of(tensor) else shards(tensor)[0].data.shape


def train(folder, *overrides, stop_at=None):
    """Returns the exit code, and the compilations so far after each step."""
    compiles, prepare_update = [], loop.prepare_update

    def watched(optimizer, step, runtime):
        compiles.append(compile_count())
        if step == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return prepare_update(optimizer, step, runtime)

    with contextlib.chdir(folder), mock.patch.object(loop, "prepare_update", watched):
        return main(["train", "tiny", *FIXED, *overrides]), compiles[1:]


def test_the_command_makes_its_own_devices_and_gives_the_cpu_losses(tmp_path):
    shared = ["train", "tiny", "train.steps=5", "train.eval_batches=1", "sample.tokens=2", "sample.temperature=0"]
    shared += ["model.num_layers=2", "train.batch_size=4"]
    command = [sys.executable, "-m", "megattn", *shared, *XLA, "mesh.data=2", "mesh.tensor=2", f"output_dir={tmp_path}"]
    plain = {name: value for name, value in os.environ.items() if name not in ("PJRT_DEVICE", "CPU_NUM_DEVICES")}
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=plain | {"MEGATTN_SELF_CHECK": "1"}
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert "data=2 fsdp=1 tensor=2" in result.stdout and "self-check failed" not in result.stderr
    passed = re.findall(
        r"The self-check passed: pallas on xla for float32 q \[2, 2, 256, 32\], k .*?\], (\w+)", result.stdout
    )
    assert passed == ["window", "causal"]
    assert main([*shared, "device=cpu", f"output_dir={tmp_path}/cpu"]) == 0
    assert_same_metrics(tmp_path, tmp_path / "cpu", abs=2e-3)
    assert (tmp_path / "sample.txt").read_text() == (tmp_path / "cpu/sample.txt").read_text()


def scanned_with_a_fault(folder, *overrides):
    with checking(folder / "cache") as check, planted("dk", "clearing"):
        return train(folder, *overrides)[0], check.warnings()


def test_a_scanned_and_recomputed_run_steps_down_before_its_first_step(run, spmd, tmp_path):
    shared = [*RUN, "train.steps=2", "model.attention.softcap=7"]
    assert run(*shared, "output_dir=cpu") == 0
    scanned = ["mesh.data=2", "mesh.tensor=2", "model.scan_layers=true", "model.recompute=true"]
    code, (warning,) = spmd(scanned_with_a_fault, tmp_path, *shared, *XLA, *scanned, devices=4)
    assert code == 0 and "dk is " in warning
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)


def sample_on_a_mesh():
    keys = [*FIXED, "model.init_std=0.3", "sample.temperature=0", "sample.tokens=20", "sample.prompt=hello"]
    mesh = ["mesh.fsdp=2", "mesh.tensor=2", "mesh.context=2", "model.scan_layers=true"]
    tokenizer, samples = load_tokenizer("bytes"), []
    tokenizer.decode = list
    plain = Runtime(torch.device("cpu"), load_config("tiny", keys))
    for runtime in (plain, XlaRuntime(load_config("tiny", [*keys, *mesh, "device=xla"]))):
        model = runtime.build_model(257)
        runtime.launch()
        metrics.clear_all()
        samples.append(
            generate(model, prompt_of(runtime.config, tokenizer, runtime.config.data.seq_length), tokenizer, runtime)
        )
    return samples, metrics.metric_data("CompileTime")[0]


def test_a_sample_on_a_mesh_compiles_twice_and_equals_that_of_the_cpu(spmd):
    (want, got), compiles = spmd(sample_on_a_mesh)
    assert got == want and len(got) == 25 and compiles == 2


def train_and_watch_shards(folder, *overrides):
    seen, backward, tensors_of = {}, XlaRuntime.backward, loop.tensors_of

    def watched_backward(runtime, loss):
        backward(runtime, loss)
        if "gradients" not in seen:  # as they rest between two parts
            runtime.launch()
            seen["gradients"] = [shard_shape(weight.grad) for weight in runtime.specs]

    def watched_tensors(*arguments):
        tensors = tensors_of(*arguments)
        seen["state"] = {name: shard_shape(tensor) for name, tensor in tensors.items()}
        return tensors

    metrics.clear_all()
    with (
        mock.patch.object(XlaRuntime, "backward", watched_backward),
        mock.patch.object(loop, "tensors_of", watched_tensors),
    ):
        return *train(folder, *overrides), seen, fallbacks()


def test_fsdp_shards_weights_gradients_and_optimiser_and_stops_compiling(run, spmd, tmp_path):
    shared = [
        *RUN,
        "model.num_layers=1",
        "model.attention.add_bias_linear=true",
        "model.attention.learnable_sinks=true",
    ]
    shared += ["train.steps=6", "train.accumulation_steps=2", "train.checkpoint_every=6"]
    shared += ["train.final_lr_fraction=0"]  # the last rate is 0, and the save refuses weights that are not finite
    code, compiles, seen, on_host = spmd(
        train_and_watch_shards, tmp_path, *shared, *XLA, "mesh.fsdp=2", "mesh.tensor=2", "mesh.data=2"
    )
    assert code == run(*shared, "output_dir=cpu") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)
    assert compiles[0] > 0 and compiles[1:] == [compiles[1]] * 4
    assert on_host == []
    for name, shape in {
        "blocks.0.attention.linear_qkv.weight": (32, 16),
        "blocks.0.attention.linear_qkv.bias": (32,),
        "blocks.0.attention.linear_proj.weight": (16, 16),
        "blocks.0.up.weight": (64, 16),
        "blocks.0.down.weight": (16, 64),
        "embedding.weight": (129, 16),
    }.items():
        keys = f"model.{name}", f"optimizer.{name}.exp_avg", f"optimizer.{name}.exp_avg_sq"
        assert [seen["state"][key] for key in keys] == [shape] * 3, name
    weights = [shape for name, shape in seen["state"].items() if name.startswith("model.")]
    assert [shape for shape in seen["gradients"] if len(shape) == 2] == [shape for shape in weights if len(shape) == 2]


def test_one_run_passes_from_mesh_to_mesh(run, spmd, tmp_path):
    """Each mesh resumes, takes a step and gets SIGTERM. Two context shards reorder rows of 512, and four cannot."""
    shared = [*RUN, "data.seq_length=512", "train.batch_size=2", "train.steps=5"]
    scan, recompute, strategy = "model.scan_layers=true", "model.recompute=true", "mesh.context_strategy"
    meshes = [
        [*XLA, "mesh.context=2", f"{strategy}=ring", "mesh.tensor=4", "mesh.sequence_parallel=true", scan, recompute],
        [*XLA, "mesh.context=4", f"{strategy}=ulysses", "mesh.fsdp=2", scan],
        [*XLA, "mesh.context=2", f"{strategy}=all_gather", "mesh.data=2", "mesh.tensor=2", recompute],
    ]
    assert train(tmp_path, *shared, stop_at=1)[0] == 143  # on the CPU, as the last step is
    for step, mesh in enumerate(meshes, 2):
        assert spmd(train, tmp_path, *shared, *mesh, stop_at=step)[0] == 143, mesh
    assert run(*shared) == run(*shared, "output_dir=cpu") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)


def test_a_step_with_every_saving_gives_the_plain_steps_results(run, spmd, tmp_path):
    shared = [*RUN, "data.seq_length=1024", "train.batch_size=2", "train.steps=1", "model.vocab_size=1030"]
    assert run(*shared, "output_dir=cpu") == 0
    shared += ["train.loss_chunks=2", "model.recompute=true", "model.keep_attention=true"]
    mesh = [*XLA, "mesh.fsdp=2", "mesh.tensor=2", "mesh.context=2", "mesh.context_chunk_size=128"]
    mesh += ["mesh.context_strategy=ring", "model.scan_layers=true"]
    assert spmd(train, tmp_path, *shared, *mesh)[0] == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)
    narrow = ["train.precision=bfloat16", "train.bfloat16_residual=true", "output_dir=narrow"]
    assert spmd(train, tmp_path, *shared, *mesh, *narrow)[0] == 0
    assert_same_metrics(tmp_path / "narrow", tmp_path / "cpu", rel=2**-7)


def check_lookup(seed):
    rng = np.random.default_rng(seed)
    sizes = [(1, 8, 1, 1), (2, 4, 1, 1), (1, 2, 2, 2), (2, 2, 2, 1), (2, 2, 1, 2), (1, 1, 4, 2)][seed % 6]
    mesh = xs.Mesh(rng.permutation(8) if seed else np.arange(8), sizes, ("data", "fsdp", "context", "tensor"))
    layout = XlaLayout(Sharding(mesh, ("data", "fsdp"), "tensor", "context"), ("fsdp", "context"), seed % 2 == 1)
    table, tokens, cotangent = torch.randn(101, 16), torch.randint(101, (8, 24)), torch.randn(8, 24, 16)
    weight = layout.mark(table.to("xla").requires_grad_(), layout.specs(table="column")["table.weight"])
    got = layout.embed(layout.mark(tokens.to("xla"), (("data", "fsdp"), ("context",))), weight)
    (gradient,) = torch.autograd.grad(got, weight, cotangent.to("xla"))
    assert got.cpu().equal(table[tokens])
    torch.testing.assert_close(
        gradient.cpu(), torch.zeros(101, 16).index_add(0, tokens.flatten(), cotangent.flatten(0, 1))
    )


def test_a_sharded_table_gives_its_rows_and_gets_their_gradients_on_shuffled_meshes(spmd):
    for seed in range(18):
        spmd(check_lookup, seed)


def count_choices(folder, *overrides):
    choose, calls = scores._choose, []
    metrics.clear_all()
    with (
        mock.patch.object(scores, "_choose", lambda *arguments: calls.append(1) or choose(*arguments)),
        mock.patch.object(loop, "evaluate", lambda *_: {"loss": 5.0}),  # The last save would run the model again.
    ):
        assert train(folder, *overrides)[0] == 0
    return len(calls), fallbacks()


@pytest.mark.parametrize("scan", ["true", "false"])
def test_selectors_train_on_a_mesh_and_keep_their_choices(run, spmd, tmp_path, scan):
    shared = [*RUN, SELECTORS, "train.steps=2", "train.batch_size=2"]
    assert run(*shared, "output_dir=cpu") == 0
    shared += [*XLA, "mesh.fsdp=2", "mesh.context=2", "mesh.tensor=2", f"model.scan_layers={scan}"]
    shared += ["model.keep_outputs=true"]
    calls, on_host = spmd(count_choices, tmp_path, *shared, "model.recompute=true", "model.keep_attention=true")
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-3)
    assert (calls, on_host) == (8 if scan == "true" else 4, [])  # two layers and two steps, which scan lowers twice


def count_forward_kernels(folder, *overrides):
    """Trains, and returns how many forward kernels went into torch_xla's graph. scan traces its body several times."""
    call, is_forward = bridges._call, []

    def counted(job, tensors):  # A Mock would keep scan's placeholder tensors alive, and torch_xla would then crash.
        is_forward.append(len(tensors) == len(deserialize(job).names))
        return call(job, tensors)

    with mock.patch.object(bridges, "_call", counted):
        assert train(folder, *overrides)[0] == 0
    return sum(is_forward)


@pytest.mark.parametrize("scan", ["true", "false"])
def test_keeping_attention_runs_the_forward_kernel_once(run, spmd, tmp_path, scan):
    shared = [*RUN, "model.num_layers=2", "train.steps=1", "train.batch_size=16", "train.checkpoint_every=null"]
    assert run(*shared, "output_dir=cpu") == 0
    shared += [*XLA, "mesh.fsdp=4", "mesh.tensor=2", f"model.scan_layers={scan}"]
    plain = spmd(count_forward_kernels, tmp_path, *shared, "output_dir=plain")
    shared += ["model.recompute=true"]
    kept = spmd(count_forward_kernels, tmp_path, *shared, "model.keep_attention=true", "train.balance_rows=true")
    assert kept == plain > 0
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)


def count_backward_matmuls(folder, *overrides):
    partition, counts = recompute.min_cut_rematerialization_partition, []

    def counted(*arguments, **options):
        graphs = partition(*arguments, **options)
        counts.append(sum(bool(re.search("mm|einsum|linear", str(node.target))) for node in graphs[1].graph.nodes))
        return graphs

    with mock.patch.object(recompute, "min_cut_rematerialization_partition", counted):
        assert train(folder, *overrides)[0] == 0
    return counts[0]


def count_dots_without_scan(*overrides):
    runtime = XlaRuntime(load_config("tiny", [*FIXED, "device=xla", "mesh.fsdp=8", *overrides]))
    model, tokens = runtime.build_model(257), runtime.place_rows(np.zeros((8, 48), np.int32))
    model(tokens, tokens, tokens).sum().backward()
    return (
        sys.modules["torch_xla"]
        ._XLAC._get_xla_tensors_hlo([weight.grad for weight in model.parameters()])
        .count(" dot(")
    )


KEEP_INPUTS = "model.keep_qkv=true", "model.keep_ffn=true"  # three and two matmuls of each block


def test_kept_outputs_spare_their_matmuls_without_scan_too(spmd):
    keys = "model.post_norms=true", "model.recompute=true"
    assert spmd(count_dots_without_scan, *keys) - spmd(count_dots_without_scan, *keys, "model.keep_outputs=true") == 4
    assert spmd(count_dots_without_scan, *keys) - spmd(count_dots_without_scan, *keys, *KEEP_INPUTS) == 10


def test_what_a_scanned_block_keeps_spares_its_matmuls(run, spmd, tmp_path):
    shared = [*RUN, "model.post_norms=true", "train.steps=2"]
    assert run(*shared, "output_dir=cpu") == 0
    shared += ["device=xla", "mesh.fsdp=4", "mesh.tensor=2", "model.scan_layers=true", "model.recompute=true"]
    plain = spmd(count_backward_matmuls, tmp_path, *shared, "train.steps=1", "output_dir=plain")
    assert spmd(count_backward_matmuls, tmp_path, *shared, "model.keep_outputs=true", *KEEP_INPUTS) == plain - 7
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)


def train_with_a_chips_kernels(folder, *overrides):
    with stand_ins.laid_out_for("v6e"), mock.patch.object(bridges, "traced", wraps=bridges.traced) as traced:
        assert train(folder, *overrides)[0] == 0
    return any("Rotary" in each[0][0] for each in traced.call_args_list)


def test_a_scanned_run_with_rope_in_the_kernel_follows_the_cpus(run, spmd, tmp_path):
    shared = [*RUN, "train.steps=3", "model.layer_pattern=[]", "data.seq_length=160", "train.precision=bfloat16"]
    shared += ["model.attention.kv_channels=16", "model.attention.qk_layernorm=true"]
    assert run(*shared, "output_dir=cpu") == 0
    shared += ["device=xla", "mesh.fsdp=4", "mesh.tensor=2", "model.attention.backend=pallas", "model.scan_layers=true"]
    shared += ["model.recompute=true", "model.keep_attention=true", "model.keep_qkv=true"]
    assert spmd(train_with_a_chips_kernels, tmp_path, *shared)
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=2**-6)


def test_a_resumed_run_repeats_its_dropout_masks(run, spmd, tmp_path):
    shared = [*RUN, "model.num_layers=1", "mesh.fsdp=8", *XLA]
    shared += ["model.attention.attention_dropout=0.2", "model.attention.output_dropout=0.2"]
    assert spmd(train, tmp_path, *shared, "output_dir=whole")[0] == 0
    assert [spmd(train, tmp_path, *shared, stop_at=stop)[0] for stop in (1, None)] == [143, 0]
    assert column(tmp_path / "out", "loss") == column(tmp_path / "whole", "loss")


def check_two_slices():
    chips = topology_devices("v6e:2x2", num_slices=2)
    config = load_config("tiny", ["mesh.slices=2", "mesh.fsdp=2", "mesh.tensor=2"])
    for local in ([0, 1, 2, 3], [4, 5, 6, 7], [0, 1], [3, 4]):
        with placed_like(chips), mock.patch.object(xla_compat, "local_device_ids", return_value=local):
            runtime = XlaRuntime(config)
        placed = shards(runtime.place_rows(np.arange(8, dtype=np.int32).repeat(2).reshape(8, 2)))
        needed = {row for device in local for row in placed[device].data.flatten().tolist()}
        assert set(np.flatnonzero(runtime.held_rows(8))) == needed != set(range(8))

    grid = runtime.mesh.get_logical_mesh()
    assert [{chips[device].slice_index for device in part.flat} for part in grid] == [{0}, {1}]
    for first, second in grid.reshape(-1, 2):  # the two chips of a tensor group are neighbours
        assert np.abs(np.subtract(chips[first].coords, chips[second].coords)).sum() == 1
    with placed_like(chips), pytest.raises(InputError, match=r"mesh\.slices is 1, but the job has 2"):
        XlaRuntime(load_config("tiny"))


@pytest.mark.libtpu
def test_only_data_spans_slices_and_a_host_reads_the_rows_of_its_chips(spmd):
    spmd(check_two_slices)


def check_layer():
    mesh = xs.Mesh(np.array([3, 6, 0, 5, 7, 1, 4, 2]), (2, 2, 2), ("x", "y", "z"))
    config = AttentionConfig(64, 4, 2, window_size=(9, 0), rotary_interleaved=True, backend="pallas")
    plain = SparseSelfAttention(replace(config, backend="reference"))
    layer = SparseSelfAttention(config, Sharding(mesh, ("z", "x"), "y"), fsdp="z", sequence_parallel=True)
    layer.load_state_dict(plain.state_dict())
    layer.to("xla")
    assert [shard_shape(weight) for weight in layer.parameters()] == [(64, 32), (32, 32)]

    metrics.clear_all()
    compiles, random = [], torch.Generator().manual_seed(0)
    for _ in range(3):
        hidden, cotangent = torch.randn(2, 4, 50, 64, generator=random)
        ids = torch.randint(-1, 3, (4, 50), generator=random)
        results = []
        for module, device in ((plain, "cpu"), (layer, "xla")):
            x = (hidden * 3).to(device).requires_grad_()
            out = module(x, segment_ids=ids.to(device)) + module(x, position_ids=(ids + 1).to(device))
            parts = [out, *torch.autograd.grad(out, [x, *module.parameters()], cotangent.to(device))]
            results.append(torch.cat([part.flatten() for part in parts]).cpu())
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        compiles.append(compile_count())
    assert compiles[0] == compiles[-1] > 0
    assert fallbacks() == []


def test_the_layer_on_the_users_own_mesh_derives_positions_and_equals_the_plain_layer(spmd):
    spmd(check_layer)


def test_a_sharded_run_that_explodes_at_once_resumes_from_its_initial_weights(run, spmd, tmp_path):
    shared = [*RUN, "model.num_layers=1", "train.steps=2"]
    wild = ["device=xla", "mesh.fsdp=8", "train.lr=1e6", "train.steps=1", "train.checkpoint_every=1"]
    assert spmd(train, tmp_path, *shared, *wild)[0] == 0
    assert run(*shared) == run(*shared, "output_dir=cpu") == 0
    assert column(tmp_path / "out", "loss") == column(tmp_path / "cpu", "loss")


def check_loading(folder):
    def mebibytes(key):
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    with contextlib.chdir(folder):
        runtime = XlaRuntime(load_config("tiny", ["model.init_from=out", "mesh.fsdp=2", "mesh.tensor=2"]))
        runtime.mesh = xs.Mesh(np.array([3, 6, 0, 5, 7, 1, 4, 2]), (1, 2, 2, 2), runtime.mesh.axis_names)
        runtime.sharding = Sharding(runtime.mesh, ("data", "fsdp"), "tensor", "context")
        model, stored = runtime.build_model(257), open_pretrained("out").weights
    assert shard_shape(model.embedding.weight) == (129, 8)
    for name, weight in model.named_parameters():
        assert weight.cpu().equal(stored.read(name)), name

    runtime = XlaRuntime(load_config("tiny", ["model.init_from=HuggingFaceTB/SmolLM2-135M-Instruct", "mesh.fsdp=8"]))
    sizes = [4 * np.prod(shape) / 2**20 for shape in runtime.pretrained.weights.shapes.values()]
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the memory that earlier tests have freed would hide a copy.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = mebibytes("VmRSS")
    runtime.build_model(49152)
    assert 0.9 * sum(sizes) < mebibytes("VmHWM") - before < sum(sizes) + max(sizes)


def test_stored_weights_reach_their_shards_on_a_shuffled_mesh_with_no_copy_on_the_host(run, spmd, tmp_path):
    assert run(*RUN, "train.steps=1", "train.checkpoint_every=1", "model.attention.add_qkv_bias=true") == 0
    spmd(check_loading, tmp_path)


def train_on_a_physical_ring(folder, *overrides):
    chips, meshes = [SimpleNamespace(coords=[number % 2, number // 2, 0]) for number in range(8)], []
    with (
        placed_like(chips),
        mock.patch.object(Monitor, "note", lambda monitor, *_: meshes.append(monitor._runtime.mesh)),
    ):
        assert train(folder, *overrides)[0] == 0
    places = np.array([chips[number].coords for number in meshes[0].device_ids]).reshape(2, 4, 3)
    assert (np.abs(places - np.roll(places, 1, 1)).sum(2) == 1).all()


def test_the_context_axis_lies_on_neighbouring_chips(run, spmd, tmp_path):
    settings = [*RUN, "train.steps=1", "model.num_layers=1"]
    assert run(*settings, "output_dir=one") == 0
    ring = "mesh.fsdp=2", "mesh.context=4", "mesh.context_strategy=ring"
    spmd(train_on_a_physical_ring, tmp_path, *settings, *XLA, *ring)
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4)


def matmul_precisions():
    def asks_for_highest(precision):
        x = XlaRuntime(load_config("tiny", [f"train.precision={precision}"])).place_rows(np.ones((8, 8), np.float32))
        return "operand_precision={highest,highest}" in xs.xla_sharding.torch_xla._XLAC._get_xla_tensors_hlo([x @ x])

    return [asks_for_highest(precision) for precision in ("float32", "bfloat16")]


def test_float32_is_multiplied_in_full(spmd):
    assert spmd(matmul_precisions) == [True, False]


def test_dpo_gives_the_cpu_losses_and_compiles_no_new_tree(run, spmd, tmp_path):
    write_preferences(tmp_path / "pairs.jsonl")
    shared = [*RUN, *DPO, "data.seq_length=512", "data.validation_fraction=0", "train.steps=4", "train.batch_size=2"]
    assert run(*shared, "output_dir=cpu") == 0
    mesh = ["mesh.tensor=2", "mesh.context=2", "mesh.context_strategy=ring", "train.loss_chunks=2"]
    code, compiles = spmd(
        train, tmp_path, *shared, *XLA, *mesh, "model.scan_layers=true", "model.recompute=true", devices=4
    )
    assert code == 0 and compiles[1] == compiles[2] and not spmd(fallbacks, devices=4)
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-3, abs=1e-5)


def distilled(folder, *overrides):
    with contextlib.chdir(folder):
        return main(["train", "tiny", *overrides])


@pytest.mark.parametrize("keys", ["mesh.fsdp=2 train.loss_chunks=2", "mesh.data=2 model.scan_layers=true"])
def test_distillation_with_frozen_weights_gives_the_cpu_losses(keys, tune, spmd, tmp_path):
    shared = ["model.init_from=base", "train.distill=0.5", "train.freeze=[embedding,blocks.0,blocks.*.up]"]
    shared += [
        "model.attention.window_size=[3,0]",
        "model.recompute=true",
        "data.validation_fraction=0",
        "train.lr=1e-2",
    ]
    assert tune(*shared, "output_dir=cpu") == 0
    assert spmd(distilled, tmp_path, *TUNE, *shared, "device=xla", "mesh.tensor=2", *keys.split(), devices=4) == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=2e-4)
