"""`megattn bench`: its workloads, its bookkeeping with stand-in figures, and small real runs."""

import json

import numpy as np
import pytest

from megattn import Tiles, Tiling, bench
from megattn.bench import WORKLOADS, Workload, cpu, peers, rows
from megattn.bench import jobs as measuring
from megattn.bench.workloads import target
from megattn.cli import bench as command
from megattn.cli import main
from megattn.estimator.kernel import total
from megattn.hardware.chips import CHIPS


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "has_tpu", lambda: False)
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)


@pytest.fixture
def jobs(monkeypatch):
    """Stands in for the compiler: we take 1.5 ms and 300 MB, and a peer 5 ms and 400 MB. Only Splash is installed."""
    seen = []

    def measure(job):
        seen.append(job)
        return measuring.Timing(5.0, 400e6) if job.peer else measuring.Timing(1.5, 300e6)

    monkeypatch.setattr(rows, "measure", measure)
    monkeypatch.setattr(total, "installed", lambda name: True)
    monkeypatch.setattr(peers, "try_each", lambda jobs: [*map(measure, jobs)])
    monkeypatch.setattr(peers, "installed", lambda peer: peer == "splash")
    return seen


def run(line, code=0):
    assert main(["bench", *line.split(), "--json", "out/figures.json"]) == code
    with open("out/figures.json") as file:
        return json.load(file)


@pytest.mark.parametrize("fields", [{}, {"window": 100}, {"documents": "even"}, {"documents": "web", "window": 300}])
def test_useful_flops_count_the_visible_pairs(fields):
    work = Workload(batch=2, length=2048, **fields)
    ids = work.segment_ids()
    pairs = (work.mask().to_dense(2048) & (ids[:, :, None] == ids[:, None])).sum()
    assert work.useful_flops() == 7 * 2 * 128 * 32 * pairs


def test_every_workload_with_a_target_has_records_no_faster_than_the_chip():
    for chip in ("v5e", "v6e"):
        for work in (work for name, work in WORKLOADS.items() if target(name, chip)):
            peak_ms = 1e3 * work.useful_flops() / CHIPS[chip].flops
            assert peak_ms < peers.record("tokamax", chip, work)["ms"] < peers.record("splash", chip, work)["ms"]


def test_recorded_figures_are_labelled_and_judged(jobs, capsys, tmp_path):
    documents, gpt2 = run("--chips v5e --workloads documents gpt2 --recorded --check", code=1)["rows"]
    assert not any(job.peer for job in jobs)
    assert documents["ratios"] == {"tokamax": 4.798 / 1.5, "splash": 15.278 / 1.5}
    assert documents["share_of_peak"] == pytest.approx(1.09 / 1.5, rel=0.01)
    assert (documents["met"], documents["lean"], gpt2["met"], gpt2["lean"]) == (True, True, False, False)
    out = capsys.readouterr().out
    assert all(
        text in out for text in ("ESTIMATED", "4.798*", "3.20x", "1.85x MISSED", "300 MORE", "recorded estimate")
    )
    assert (tmp_path / "runs/bench.png").read_bytes().startswith(b"\x89PNG")


def test_an_installed_peer_is_measured_and_alone_gets_more_vmem(jobs):
    [row] = run("--chips v6e --workloads causal --check")["rows"]
    assert {peer: figure["source"] for peer, figure in row["peers"].items()} == {
        "tokamax": "recorded",
        "splash": "estimated",
    }
    flags = {job.peer: measuring.environment(job)["LIBTPU_INIT_ARGS"] for job in jobs}
    assert flags == {None: "", "splash": "--xla_tpu_scoped_vmem_limit_kib=65536"}


def test_without_libtpu_it_says_so_and_estimates_no_peer(jobs, monkeypatch, capsys):
    monkeypatch.setattr(total, "installed", lambda name: False)
    figures = run("--chips v6e --workloads causal")
    assert figures["estimator"] == "layout" and [job.peer for job in jobs] == [None]
    assert "ESTIMATED from Mosaic's layout passes" in capsys.readouterr().out
    assert main(["bench", "--chips", "tpu7x"]) == 1 and "only the TPU compiler has" in capsys.readouterr().err


def test_decoding_takes_longer_than_reading_the_cache():
    (row,) = run("--decoding --chips v6e")["rows"]
    assert 1 < row["value"] / (1e3 * 8 * 8 * 32768 * 128 * 4 / 1.64e12) < 1.5


def test_records_do_not_stand_for_other_documents(jobs, capsys):
    documents, causal = run("--chips v5e --workloads documents causal --seed 3 --check", code=1)["rows"]
    assert list(documents["peers"]) == ["splash"] and documents["met"] is None and "tokamax" in causal["peers"]
    assert not np.array_equal(jobs[0].work.segment_ids(), WORKLOADS["documents"].segment_ids())
    assert "No Tokamax figure for documents on v5e" in capsys.readouterr().out


def test_on_a_tpu_calls_are_timed_and_never_held_against_estimates(jobs, monkeypatch, capsys):
    monkeypatch.setattr(command, "has_tpu", lambda: True)
    monkeypatch.setattr(measuring, "attached_chip", lambda: "TPU v6 lite")
    [row] = run("--workloads causal")["rows"]
    assert all(job.timed for job in jobs) and row["chip"] == "v6e" and list(row["peers"]) == ["splash"]
    assert "ESTIMATED" not in capsys.readouterr().out
    assert main(["bench", "--chips", "v5e"]) == 1 and "cannot time v5e" in capsys.readouterr().err
    assert run("--workloads causal --chips v5e --estimate")["method"] == "estimated"


def test_the_sweep_fits_the_shape_and_keeps_the_best_setting_that_compiles(monkeypatch):
    work, tried = Workload(heads=14, kv_heads=2, length=2560), []

    def measure(job):
        tried.append(job.setting)
        if job.setting["forward"][2] == 256:
            return bench.MeasurementError("out of VMEM")
        return measuring.Timing(sum(job.setting["forward"]), 0)

    monkeypatch.setattr(peers, "try_each", lambda jobs: [*map(measure, jobs)])
    assert peers.best("tokamax", "v5e", work, timed=False)[1]["forward"] == [512, 512, 512]
    assert {setting["options"].get("num_stacked_q_heads", 1) for setting in tried} == {1, 7}
    assert not any("max_logit_const" in setting["options"] for setting in tried)  # This workload has no softcap.
    assert all(2560 % size == 0 for setting in tried for size in setting["forward"] + setting["backward"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shape lenght=4096", "did you mean length?"),
        ("--shape length=4k", "length must be an integer of at least 1, got '4k'"),
        ("--shape heads=12", "kv_heads=8 must divide heads=12"),
        ("--shape softcap=nan", "softcap must be a positive number"),
        ("--shape documents=books", "'books'"),
        ("--shape length=128,length=256", "each key once"),
        ("--chips v4", "v4 can only be timed"),
        ("--seed -1", "got -1"),
        ("--workloads causal --seed 1", "no chosen workload has any"),
        ("--chart out.svg", "out.svg"),
        ("--json .", "is a folder"),
        ("--cpu --chips v5e", "--chips is for the TPU benchmark"),
    ],
)
def test_bad_options_are_refused_before_any_measurement(line, message, jobs, capsys):
    assert main(["bench", *line.split()]) == 1
    assert message in capsys.readouterr().err and not jobs


def test_the_cpu_comparison_runs_and_checks_that_both_sides_agree(monkeypatch):
    assert "boolean mask" in cpu.report(cpu.compare(seed=0, length=128))
    monkeypatch.setattr("megattn.masks.causal", lambda: None)
    with pytest.raises(AssertionError, match="not close"):
        cpu.compare(seed=0, length=128)


def test_timing_runs_a_step_on_the_device_present():
    import jax

    from megattn.bench.worker import Function, time_function

    calls = []

    def fn(x, ids):
        jax.debug.callback(calls.append, ids.sum())
        return x @ x

    timing = time_function(Function(fn, (jax.ShapeDtypeStruct((8, 8), "bfloat16"), np.arange(4))))
    jax.effects_barrier()
    assert timing.ms > 0 and len(calls) > 1 and all(total == 6 for total in calls)


def test_a_real_estimate_follows_the_tiling_and_the_documents():
    [row] = run("--chips v5e --shape heads=2,kv_heads=1,length=512 --recorded")["rows"]
    work, tiles = Workload(heads=2, kv_heads=1, length=512), Tiles(query=128, key=128, heads=1)
    packed = bench.estimate(work, "v5e", Tiling(tiles, tiles), segment_ids=np.arange(512, dtype=np.int32)[None] // 128)
    assert 0.05 < row["share_of_peak"] < 1 and packed.ms != row["ours"]["ms"]
    for _, kernel in packed.kernels:  # 2 heads of 4 documents, each one tile
        assert max(block.visits for block in kernel.blocks if block.ops["mxu"]) == 8


def test_a_failure_in_the_measuring_process_keeps_its_message():
    with pytest.raises(bench.MeasurementError, match=r"segment ids must have shape \(1, 8192\)"):
        bench.estimate(Workload(), "v5e", segment_ids=np.zeros((1, 5), np.int32))
