"""`megattn check`, with and without the TPU compiler. It gets a process of its own, since it chooses the devices."""

import base64
import contextlib
import io
import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest

from megattn.bench import tuning
from megattn.cli import main
from megattn.estimator.hlo import take_inventory
from megattn.estimator.kernel.report import Estimate, KernelEstimate
from megattn.estimator.step import search
from megattn.estimator.step.compiler import Compiled, topology_devices, use_compiler_flags

jax = pytest.importorskip("jax")

_FORWARD = base64.b64encode(b"megattn_forward").decode()
THREE_KERNELS = (
    "ENTRY %main {\n  %x = bf16[8,128]{1,0} parameter(0)\n"
    + "".join(
        f'  %k{n} = bf16[8,128]{{1,0}} custom-call(%x), custom_call_target="tpu_custom_call", '
        f'backend_config={{"body":"{_FORWARD}"}}\n'
        for n in range(3)
    )
    + "}"
)
MODEL = ["model.num_layers=3", "model.ffn_hidden_size=1024", "model.vocab_size=65536", "data.separator=0"]
MODEL += [f"model.attention.{size}" for size in ("hidden_size=512", "num_attention_heads=4", "num_query_groups=2")]
PARAMETERS = 2 * 65536 * 512 + 3 * (512 * (1024 + 512 + 3 * 1024) + 2 * 512) + 512


def captured(*arguments, config="llama3_8b"):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch.dict(os.environ),
    ):
        return main(["check", config, "--topology", *map(str, arguments)]), out.getvalue(), errors.getvalue()


@pytest.fixture(scope="module")
def check():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments, run=captured, **options: pool.submit(run, *arguments, **options).result()


STEP = [
    *MODEL,
    "data.seq_length=512",
    "train.batch_size=4",
    "train.accumulation_steps=2",
    "mesh.fsdp=2",
    "mesh.tensor=2",
]


@pytest.mark.parametrize("mode", [pytest.param([], marks=pytest.mark.libtpu), ["--quick"]], ids=["compiled", "quick"])
def test_the_report_has_times_and_per_shard_kernels_and_counts_donated_buffers_once(check, tmp_path, mode):
    files = "--json", tmp_path / "new/step.json", "--hlo", tmp_path / "step.hlo"
    code, report, errors = check("v5e:2x2", *STEP, "model.keep_attention=false", *mode, *files)
    assert code == 0, errors
    assert report.startswith(f"{PARAMETERS:,} parameters") and re.search(
        "The step (fits|should fit) v5e:2x2.\n$", report
    )
    assert (
        "Recording" in errors and "ESTIMATE" in report and ("layout passes" in report.replace("\n", " ")) == bool(mode)
    )

    operands = "bf16[1,2,512,128] bf16[1,1,512,128] bf16[1,1,512,128]"  # half of a part's rows, and half of the heads
    assert f"6 x forward   {operands} f32[1,128,512]\n" in report  # Each layer is recomputed, with RoPE's angles.
    assert f"3 x backward  {operands} " in report
    assert "causal()  10 of 16" in report
    assert re.search(r"\d+ x all-gather +[\d.,]+ MiB", report)
    assert sum(take_inventory((tmp_path / "step.hlo").read_text()).kernels.values()) == 9

    total, capacity, inputs, *others = map(float, re.findall(r"([\d.]+) GiB", report))
    assert inputs == pytest.approx(PARAMETERS * 16 / 4 / 2**30, abs=0.01)  # weight, gradient and two moments
    assert capacity == 15.75 and total == pytest.approx(inputs + sum(others), abs=0.02)
    assert mode or others[0] == 0  # Every output reuses an input.

    figures = json.loads((tmp_path / "new/step.json").read_text())
    seconds, matrices = figures["step_ms"] / 1e3, 65536 * 512 + 3 * 512 * (1024 + 512 + 3 * 1024)
    flops = 6 * matrices * 512 + 3 * 12 * 512 * (512 * 513 / 2)  # of the one row that falls to each chip
    assert figures["tokens_per_second_per_chip"] == pytest.approx(512 / seconds)
    assert figures["mfu"] == pytest.approx(flops / seconds / 197e12)
    assert (
        sum(figures["time_ms"].values()) == pytest.approx(figures["step_ms"]) and min(figures["time_ms"].values()) > 0
    )
    assert figures["time_ms"]["matmuls"] > 1e3 * 6 * matrices * 512 / 197e12
    assert (figures["rows_per_chip"], figures["hbm_gib"]) == (1, pytest.approx(total, abs=0.01))


def test_the_quick_estimate_of_llama_3_lies_between_a_measured_run_and_the_chips_peak(tmp_path):
    """MaxText publishes 7,247 tokens/s/chip for this model on v6e, whose peak is 918 TFLOP/s."""
    command = ["check", "llama3_8b", "--topology", "v6e-64", "--quick", "--json", tmp_path / "step.json"]
    done = subprocess.run([sys.executable, "-m", "megattn", *command], capture_output=True, text=True, check=True)
    figures = json.loads((tmp_path / "step.json").read_text())
    matrices, attention = 7.505e9, 32 * 8192 * 4096  # Recomputation runs most of the blocks' matmuls once more.
    assert 7247 < figures["tokens_per_second_per_chip"] < 918e12 / (7 * matrices + 6 * attention)
    state, activations = 16 * 8.03e9 / 64, 32 * 8192 * 4096 * 2 * 2  # each block's input and attention, in bfloat16
    assert (state + activations) / 2**30 < figures["hbm_gib"] < 31.25
    assert "--xla_tpu_scoped_vmem_limit_kib=98304" in done.stdout and "32 x forward" in done.stdout
    # A part gathers each bfloat16 matrix of the blocks twice, and the head once. The embedding stays where it is.
    gathered = float(re.search(r"all-gather +([\d,.]+) MiB", done.stdout)[1].replace(",", ""))
    assert gathered == pytest.approx(32 * 2 * 416 + 1002, abs=10)


def test_a_step_with_experts_does_the_chosen_work_and_keeps_each_chips_tokens_to_itself(check, tmp_path):
    keys = ["model.transformers.num_hidden_layers=1", "model.transformers.vocab_size=151680", "train.loss_chunks=1"]
    keys += ["mesh.fsdp=4", "train.batch_size=16", "model.recompute=false", "model.attention.backend=reference"]
    files = ["--json", tmp_path / "step.json", "--hlo", tmp_path / "step.hlo"]
    _, report, errors = check("v5e:2x2", "--quick", *keys, *files, config="qwen3_30b_a3b")
    assert "1 x grouped matmul  bf16[262144,2048] bf16[128,1536,2048]" in report, errors
    rows = 4 * 8192 * 8  # Each of the 127 edges between experts may cost one more tile of 128 rows.
    assert json.loads((tmp_path / "step.json").read_text())["expert_flops_ratio"] == pytest.approx(1 + 127 * 128 / rows)
    assert not re.search(rf"\[{16 * 8192},", (tmp_path / "step.hlo").read_text())


def test_it_takes_the_lengths_of_the_configs_own_documents(check, tmp_path):
    (tmp_path / "short.jsonl").write_text("".join(json.dumps({"text": f"{n:099}"}) + "\n" for n in range(500)))
    keys = ["v5e:2x2", "--quick", "device=xla", "data.seq_length=2048", "model.num_layers=1", "model.layer_pattern=[]"]
    kernels = {}
    for name in ("short", "absent"):
        path = tmp_path / f"{name}.jsonl"
        code, report, errors = check(*keys, f"data.path={path}", "--json", tmp_path / "step.json", config="tiny")
        assert code == 0, errors
        assert re.search("own documents, of 9[5-9] tokens" if name == "short" else f"not be read.*{path}", report)
        kernels[name] = json.loads((tmp_path / "step.json").read_text())["time_ms"]["kernels"]
    assert kernels["short"] < kernels["absent"] / 2


def test_the_search_prints_overrides_and_reports_on_them(check):
    keys = ["v5e:2x2", *STEP, "model.num_layers=1", "--quick", "--search"]
    code, report, errors = check(*keys, run=searching_briefly)
    assert code == 0, errors
    speeds = [int(x.replace(",", "")) for x in re.findall(r"([\d,]+) tokens/s/chip", errors + report)]
    assert len(speeds) == 3 and speeds[0] < speeds[1] == speeds[2]
    assert report.startswith("The fastest settings found: train.accumulation_steps=1\n") and "1 x 4 rows" in report


def searching_briefly(*arguments):
    with mock.patch.object(search, "_moves", lambda config: [{"train": {"accumulation_steps": 1}}]):
        return captured(*arguments)


def with_a_stand_in_for_libtpu(*arguments):
    """The compiler returns a known schedule, and the kernel estimator a known time."""
    from megattn.cli import check
    from megattn.estimator.step import estimate, trace

    def try_each(jobs):
        assert [(job.quick, job.work.heads, job.segment_ids.shape) for job in jobs] == [(False, 2, (1, 512))]
        kernels = {"megattn_forward": 0.001, "megattn_backward": 0.01}
        return [
            Estimate(None, [(x, KernelEstimate(time, 0, 0, 0, [])) for x, time in kernels.items()], 1.0, 0, "compiler")
        ]

    with (
        mock.patch.object(check, "installed", return_value=True),
        mock.patch.object(check, "topology_devices"),
        mock.patch.object(trace, "topology_devices", return_value=[None] * 4),
        mock.patch.object(estimate, "compile_graph", return_value=Compiled(THREE_KERNELS, 1, 1, 1, 1, 1)),
        mock.patch.object(tuning, "try_each", try_each),
    ):
        return captured(*arguments)


def test_a_compiled_step_takes_its_kernels_times_from_the_kernel_estimator(check):
    code, report, errors = check("v5e:2x2", *STEP, run=with_a_stand_in_for_libtpu)
    assert code == 0 and "Time: 6.0 ms a step" in report, errors  # two parts of three layers' forward kernels


def test_each_kind_of_layer_gets_its_own_time_and_so_does_a_selector(check, tmp_path):
    pattern = "[{selector: {kind: moba, block_size: 128, blocks: 2}}, {window_size: [127, 0]}]"
    step = ["data.seq_length=16384", "train.batch_size=4", "train.accumulation_steps=1", "mesh.fsdp=4"]
    step += ["model.vocab_size=1024", "model.attention.num_query_groups=1", "model.scan_layers=false"]
    files = "--json", tmp_path / "step.json"
    code, report, errors = check("v5e:2x2", *MODEL, *step, f"model.layer_pattern={pattern}", "--quick", *files)
    assert code == 0 and re.search(r"2 x causal\(\), selector moba +gathered_forward [\d.]+ ms", report), errors
    figures = json.loads((tmp_path / "step.json").read_text())
    selecting, window = (layer["kernels_ms"] for layer in figures["layers"])
    assert list(selecting) == ["gathered_forward", "gathered_backward"] and list(window) == ["forward", "backward"]
    assert figures["time_ms"]["kernels"] == pytest.approx(2 * sum(selecting.values()) + sum(window.values()))
    assert 1 < sum(window.values()) / (1e3 * 14 * 128 * 4 * 16384 * 128 / 197e12) < 6  # A tile visits twice the pairs.


def test_a_kernel_that_cannot_be_priced_leaves_the_memory_but_no_time(check, tmp_path):
    (tmp_path / "wave.py").write_text("def wave(score, b, h, i, j):\n    return score.sin()\n")
    keys = ["v5e:2x2", *STEP, "model.num_layers=1", f"model.attention.score_mod={tmp_path / 'wave.py'}:wave", "--quick"]
    code, report, errors = check(*keys)
    assert code == 0 and re.search(r"no estimate, because .*no price for Mosaic's math\.(sin|cos)", report), errors
    assert "HBM:" in report


def test_a_chip_without_a_model_gets_memory_but_no_time(check, tmp_path):
    code, report, _ = check("v5p-8", *STEP, "model.num_layers=1", "--quick", "--json", tmp_path / "step.json")
    assert code == 0 and "no estimate, because the estimator has no model of v5p" in report
    figures = json.loads((tmp_path / "step.json").read_text())
    assert figures["step_ms"] is None and figures["hbm_gib"] > 0.25


@pytest.mark.libtpu
def test_latent_attention_compiles(check):
    latent = ["model.attention.multi_latent_attention=true", "model.attention.num_query_groups=null"]
    step = ["data.seq_length=512", "train.batch_size=4", "train.accumulation_steps=1", "mesh.fsdp=4"]
    code, report, errors = check("v5e:2x2", *MODEL[:-1], *latent, *step)
    assert code == 0 and "3 x backward" in report, errors


@pytest.mark.libtpu
def test_a_selector_compiles_with_the_gathering_kernels(check):
    selector = "model.attention.selector={kind: moba, block_size: 128, blocks: 2}", "model.attention.num_query_groups=1"
    step = ["data.seq_length=16384", "train.batch_size=4", "train.accumulation_steps=1", "mesh.fsdp=4"]
    code, report, errors = check("v5e:2x2", *MODEL, "model.vocab_size=1024", *selector, *step)
    assert code == 0 and "3 x gathered_backward" in report and "2 blocks of 128 keys" in report, errors


@pytest.mark.libtpu
def test_a_step_that_the_compiler_cannot_fit_is_refused_with_remedies(check):
    """The weights would fit if the chips split them, so only the compiler can tell."""
    step = ["model.num_layers=1", "model.scan_layers=false", "model.recompute=false", "model.vocab_size=1_500_000"]
    step += ["data.seq_length=128", "train.batch_size=4", "train.accumulation_steps=1", "mesh.fsdp=1"]
    code, report, errors = check("v5e:2x2", *MODEL, *step)
    assert code == 1 and "fits" not in report
    assert re.search(r"out of memory on v5e:2x2.*15\.75G hbm.*move chips from mesh.data to mesh.fsdp", errors), errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["v5e:2x2", "--quick"], "out of memory on v5e:2x2, whatever the mesh: 8,030,261,248 parameters"),
        (["v5e:2x2", "--quick", *MODEL], "mesh.fsdp 64 .* must equal the 4 chips"),
        (
            ["v5e:2x2", "--quick", *MODEL, "mesh.fsdp=1", "train.batch_size=4"],
            "train.batch_size 4 must be a multiple of 8",
        ),
        (["v5p-8", "--search"], "--search compares times, but the estimator has no model of v5p"),
        (["v5e:2x2", "--json", "."], "is a folder"),
        (["v5e:2x2", "device=cpu"], "set device=xla"),
        (["v6e"], "must be a slice"),
        (["v3:2x2"], "names the chip v3"),
        pytest.param(["v5e:3x5"], "v5e:3x5 is no slice", marks=pytest.mark.libtpu),
        (["v6e:64x64"], "4096 devices; at most 1024"),
    ],
)
def test_what_cannot_fit_or_divide_gets_one_line(check, arguments, message):
    code, _, errors = check(*arguments)
    assert code == 1 and re.fullmatch(f"megattn check: .*{message}.*\n", errors), errors


def test_a_backward_pass_can_be_recorded_for_256_chips():
    prepare = "import torch; from megattn.hardware.devices import prepare_xla; prepare_xla(256)"
    record = "x = torch.ones(2, device='xla', requires_grad=True); x.sum().backward(); assert x.grad.shape == (2,)"
    subprocess.run([sys.executable, "-c", f"{prepare}; {record}"], check=True)


@pytest.mark.libtpu
def test_v4_has_one_device_for_each_chip():
    assert len(topology_devices("v4:2x2x1")) == 4


@pytest.mark.parametrize("chip", ["v4", "v5e", "v6e"])
def test_the_compiler_flags_are_those_of_torch_xla(chip):
    torch_xla, flags = pytest.importorskip("torch_xla"), []
    for set_flags in (torch_xla._setup_libtpu_flags, lambda: use_compiler_flags(chip)):
        with (
            mock.patch.dict(os.environ, LIBTPU_INIT_ARGS="--xla_latency_hiding_scheduler_rerun=3"),
            mock.patch("torch_xla._internal.tpu.version", return_value=int(chip[1])),
        ):
            set_flags()
            flags.append(set(os.environ["LIBTPU_INIT_ARGS"].split()))
    assert flags[0] == flags[1]


@pytest.mark.libtpu
def test_collectives_are_counted_with_their_loops_and_bytes():
    mesh, rows = jax.sharding.Mesh(np.array(topology_devices("v5e:2x2")), "x"), jax.P("x")

    def program(x):
        ring = [(n, (n + 1) % 4) for n in range(4)]
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.ppermute(x @ x, "x", ring), x)
        whole = jax.lax.all_gather(x, "x", tiled=True)
        return jax.lax.psum_scatter(whole @ x, "x", tiled=True)

    x = jax.ShapeDtypeStruct((4096, 1024), jax.numpy.bfloat16, sharding=jax.NamedSharding(mesh, rows))
    compiled = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=rows, out_specs=rows)).lower(x).compile()
    inventory, shard = take_inventory(compiled.as_text()), 2 << 20
    # The compiler pads the reduce-scatter, and evens the shards out with one more small permute.
    assert inventory.collectives == {"collective-permute": 6, "all-gather": 1, "reduce-scatter": 1}
    sizes = {"collective-permute": 5 * shard, "all-gather": 4 * shard, "reduce-scatter": shard}
    assert inventory.collective_bytes == pytest.approx(sizes, rel=0.05)


def test_the_tiles_of_a_mask_mod_are_counted(tmp_path):
    from megattn.estimator.step.report import _describe_tiles
    from megattn.training.run_config import load_config

    (tmp_path / "near.py").write_text("def near(b, h, i, j):\n    return i - j < 100\n")
    config = load_config("tiny", ["data.seq_length=512", f"model.attention.mask_mod={tmp_path / 'near.py'}:near"])
    assert _describe_tiles(config.model.attention.build_mask(), config, None) == "7 of 16 (44%)"
