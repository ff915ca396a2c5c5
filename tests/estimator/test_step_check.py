"""`megattn check` with the real TPU compiler, in a process of its own, since it chooses that process's devices."""

import contextlib
import io
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest

from megattn.cli import main
from megattn.estimator.step.absent_slice import use_compiler_flags
from megattn.estimator.step.compiler import topology_devices
from megattn.estimator.step.inventory import take_inventory

jax = pytest.importorskip("jax")

MODEL = ["model.num_layers=3", "model.ffn_hidden_size=1024", "model.vocab_size=65536", "data.separator=0"]
MODEL += [f"model.attention.{size}" for size in ("hidden_size=512", "num_attention_heads=4", "num_query_groups=2")]
PARAMETERS = 2 * 65536 * 512 + 3 * (512 * (1024 + 512 + 3 * 1024) + 2 * 512) + 512


def captured(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        return main(["check", "llama3_8b", "--topology", *arguments]), out.getvalue(), errors.getvalue()


@pytest.fixture(scope="module")
def check():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(captured, *arguments).result()


@pytest.mark.libtpu
def test_the_report_has_per_shard_kernels_and_counts_donated_buffers_once(check):
    step = ["data.seq_length=512", "train.batch_size=4", "train.accumulation_steps=2"]
    code, report, errors = check("v5e:2x2", *MODEL, *step, "mesh.fsdp=2", "mesh.tensor=2")
    assert code == 0, errors
    assert report.startswith(f"{PARAMETERS:,} parameters") and report.endswith("The step fits v5e:2x2.\n")

    operands = "bf16[1,2,512,128] bf16[1,1,512,128] bf16[1,1,512,128]"  # half of a part's rows, and half of the heads
    assert f"6 x forward   {operands}\n" in report  # each layer is recomputed
    assert f"3 x backward  {operands} " in report
    assert "causal()  10 of 16" in report
    assert re.search(r"\d+ x all-gather +[\d.,]+ MiB", report)

    total, capacity, inputs, fresh, temporaries, program = map(float, re.findall(r"([\d.]+) GiB", report))
    assert inputs == pytest.approx(PARAMETERS * 16 / 4 / 2**30, abs=0.01)  # weight, gradient and two moments
    assert (fresh, capacity) == (0, 15.75)
    assert total == pytest.approx(inputs + temporaries + program, abs=0.02)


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
        pytest.param(
            ["v5e:2x2"],
            "out of memory on v5e:2x2, whatever the mesh: 8,030,261,248 parameters",
            marks=pytest.mark.libtpu,
        ),
        pytest.param(["v5e:2x2", *MODEL], "mesh.fsdp 64 .* must equal the 4 chips", marks=pytest.mark.libtpu),
        pytest.param(
            ["v5e:2x2", *MODEL, "mesh.fsdp=1", "train.batch_size=4"],
            "train.batch_size 4 must be a multiple of 16",
            marks=pytest.mark.libtpu,
        ),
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
    prepare = "import torch; from megattn.hardware.pjrt import prepare_xla; prepare_xla(256)"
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
    from megattn.training.loader import load_config

    (tmp_path / "near.py").write_text("def near(b, h, i, j):\n    return i - j < 100\n")
    config = load_config("tiny", ["data.seq_length=512", f"model.attention.mask_mod={tmp_path / 'near.py'}:near"])
    assert _describe_tiles(config.model.attention.build_mask(), config, None) == "7 of 16 (44%)"
