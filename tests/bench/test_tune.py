"""`megattn tune`: its search with stand-in times, and the real estimate of one pass."""

import math

import jax
import numpy as np
import pytest
import stand_ins
import yaml

from megattn import Tiles, Tiling, masks, mods
from megattn.backends.self_check import verdicts
from megattn.bench import Workload, chip_tuning, jobs, mod_costs, tuning, worker
from megattn.bench.tuning import chip_part
from megattn.cli import main, tune
from megattn.core.settings import Settings
from megattn.training.run_config import load_config


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "has_tpu", lambda: False)
    (tmp_path / "text.jsonl").write_text(('{"text": "%s"}\n' % ("x" * 511)) * 100)
    settings = "data.seq_length=2048 mesh.data=4 mesh.tensor=2 model.attention.num_attention_heads=8"
    return ["tiny", f"data.path={tmp_path / 'text.jsonl'}", *settings.split()]


def test_it_finds_the_best_tiles_for_a_chips_share_and_prints_them_as_yaml(arguments, monkeypatch, capsys):
    seen = []

    def time(job):
        """Forward is best at (512, 1024, 2), the largest queries do not compile, and backward cannot be improved."""
        seen.append(job)
        tiles = getattr(job.tiling, job.passes.only)
        if tiles and tiles.query == 1024:
            return jobs.MeasurementError("too large")
        apart = tiles and abs(math.log2(tiles.query / 512)) + abs(math.log2(tiles.key / 1024)) + abs(tiles.heads - 2)
        return jobs.Timing(1.0 if tiles is None else apart + (0.5 if job.passes.only == "forward" else 0.995), 0)

    monkeypatch.setattr(tuning, "try_each", lambda given: [*map(time, given)])
    assert main(["tune", *arguments, "--chip", "v6e"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "tiling:" in line]
    tiling = yaml.safe_load(lines[0])["tiling"]
    config = load_config("tiny", [f"model.attention.tiling={tiling}"])
    assert len(lines) == 2 and config.model.attention.tiling == Tiling(forward=Tiles(512, 1024, 2))
    assert {job.passes.settings.mask for job in seen} == {masks.window(63), masks.causal()}
    assert seen[0].work == Workload(batch=2, heads=4, kv_heads=1, length=2048, head_dim=16, value_dim=16)
    assert (seen[0].segment_ids == np.arange(2048) // 512).all()


def test_on_a_chip_it_settles_the_paths_and_then_each_pass_among_the_candidates_that_passed(monkeypatch):
    def run_each(function, names, *arguments, environment):
        """Tails and turned sums cost time here. Forward is best with 512 queries, whose 1024 keys are wrong."""
        for name in names:
            tiling, without = verdicts.from_text(name)
            forward, backward = (None, None) if tiling is None else (tiling.forward, tiling.backward)
            ms = 10 + sum(-1 if path in ("tails", "turned sums") else 1 for path in without)
            ms += 0 if forward is None else 1 - 2 * (forward.query == 512 and forward.heads == 2) - forward.key / 2000
            is_wrong = forward is not None and forward.key == 1024
            yield name, {"passed": not is_wrong, "ms": ms + (backward is not None), "error": "out is wrong"}

    monkeypatch.setattr(chip_tuning, "run_each", run_each)
    config, shown = load_config("llama3_8b"), {}
    part = chip_part(config, config.model.attention, "xla", "v6e")
    winner, times = chip_tuning.search(part, np.zeros((2, 8192), np.int32), "xla", "v6e", shown.__setitem__)
    assert winner == (Tiling(forward=Tiles(512, 768, 2)), ("tails", "turned sums")) and times[None, ()] == 10
    assert {(path,) for path in ("tails", "rows of ones", "turned sums", "clearing")} < {x.without for x in times}
    assert shown[Tiling(forward=Tiles(512, 1024, 2)), winner.without] == "out is wrong"


def test_on_a_chip_it_says_when_the_config_would_keep_a_run_from_the_winner(arguments, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("MEGATTN_CACHE", str(tmp_path))
    monkeypatch.setattr(tune, "has_tpu", lambda: True)
    monkeypatch.setattr(tune, "attached_tpu", lambda: "v6e")
    monkeypatch.setattr(tune, "devices_present", lambda *_: {"xla": "TPU v6e, through torch_xla"})
    monkeypatch.setattr(chip_tuning, "search", lambda *_: (chip_tuning.Candidate(), {chip_tuning.Candidate(): 1.0}))
    assert main(["tune", *arguments, "--chip=v5e"]) == 1
    assert "this machine has a v6e, so it cannot time v5e" in capsys.readouterr().err
    assert main(["tune", *arguments, "model.attention.tiling={forward: {query: 128, key: 128, heads: 1}}"]) == 0
    assert "only if you remove model.layer_pattern.1.tiling" in capsys.readouterr().out
    assert len(list(tmp_path.rglob("winner-*.json"))) == 2


def test_it_needs_a_chip(arguments, capsys):
    assert main(["tune", *arguments]) == 1
    assert "name one to estimate for, such as --chip v6e" in capsys.readouterr().err


def test_one_pass_is_estimated_alone_with_documents_dropout_and_a_trained_mod():
    work, ids = Workload(heads=1, kv_heads=1, length=256), np.zeros((1, 256), np.int32)
    settings, tiling = Settings(masks.causal(), 0.1, dropout=0.1), Tiling(*[Tiles(128, 128, 1)] * 2)
    passes = (
        mod_costs.traced_passes(work, settings, mods.RelativeBias(1), only=name) for name in ("forward", "backward")
    )
    reports = jobs.try_each([jobs.Job(work, "v5e", tiling=tiling, segment_ids=ids, passes=each) for each in passes])
    assert [[name for name, _ in report.kernels] for report in reports] == [["megattn_forward"], ["megattn_backward"]]


def test_latent_attention_is_measured_with_its_own_sizes():
    config = load_config("latent_attention")
    job = tuning.layer_job(config, config.model.attention, np.zeros((1, 256), np.int32), "v5e")
    (function,) = worker.functions(job)
    (out, *_), gradients = jax.eval_shape(function.fn, *function.args)
    assert [x.shape[3] for x in (out, *gradients)] == [32, 48, 48, 32]


def test_chunks_are_measured_as_a_run_counts_them():
    config = load_config("tiny", ["model.attention.chunk_size=64", "model.layer_pattern=[]"])
    job = tuning.layer_job(config, config.model.attention, np.repeat(np.int32([[0, 1]]), [10, 246], 1), "v5e")
    queries, keys = (x.ravel() for x in job.passes.captured)
    assert np.flatnonzero(keys == queries[100]).tolist() == list(range(74, 138))
    (function,) = worker.functions(job)
    assert jax.eval_shape(function.fn, *function.args)[0][0].shape[2] == 256


@pytest.mark.parametrize("keys", [[], ["model.attention.qk_layernorm=true"], ["model.attention.rotary_percent=0.25"]])
def test_the_tuned_call_is_the_one_that_the_layer_makes_on_that_chip(keys):
    config = load_config("tiny", ["train.precision=bfloat16", "data.seq_length=256", *keys])
    part = chip_part(config, config.model.attention, "xla", "v6e")
    with stand_ins.laid_out_for("v6e"):  # The layer then takes meta tensors for those of a chip.
        assert chip_part(config, config.model.attention, "xla", None) == part
    assert (part.settings.rotary is None) == ("rotary_percent" in str(keys))
