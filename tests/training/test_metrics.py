"""MFU, the time left, the stable phase of the schedule, and the trackers."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from runs import FIXED, RUN, VARIED, column
from torch.utils.flop_counter import FlopCounterMode

from megattn.config.schema import TrainConfig
from megattn.data.load import load_data
from megattn.hardware.devices import lowering_for
from megattn.models.gpt import GPT
from megattn.training.metrics import Flops, Meter, Pace, Work
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime
from megattn.training.step import learning_rate


def test_warm_up_stable_and_decay():
    settings = TrainConfig(steps=8, warmup_steps=2, lr=2, schedule="wsd", decay_steps=4, final_lr_fraction=0)
    assert [learning_rate(step, settings) for step in range(1, 9)] == [1, 2, 2, 2, 1.5, 1, 0.5, 0]


@pytest.mark.parametrize("tied", [False, True])
def test_flops_are_torchs_count_of_the_projections_plus_the_visible_pairs(run, tied):
    keys = [*FIXED, VARIED, f"model.tie_embeddings={tied}", "model.layer_pattern.0.window_size=[7,0]"]
    config = load_config("tiny", [*keys, "model.attention.backend=reference"])
    runtime, data = Runtime(torch.device("cpu"), config), load_data(config)
    model, (inputs, _, ids, positions) = runtime.build_model(257), data.rows.batch(0, 8)
    assert (ids >= 0).all()
    with FlopCounterMode(display=False) as counter:
        model(*map(torch.from_numpy, (inputs, ids, positions))).sum().backward()
    distance, same = np.arange(48)[:, None] - np.arange(48), ids[:, :, None] == ids[:, None]
    pairs = (same & (distance >= 0)).sum() + (same & (distance >= 0) & (distance <= 7)).sum()
    projections = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert Meter(model, data, runtime).work(0) == (384, {"tokens": 384}, projections + 12 * 32 * pairs, None)
    runtime.device = torch.device("xla")
    with lowering_for("v5e"):
        assert Meter(model, data, runtime).work(0).peak == 197e12


@pytest.mark.parametrize("rule", ["q - k <= 7", "(q - k) % 3 == 0", "q // 8 == k // 8"])
def test_the_pairs_that_a_mask_mod_hides_are_no_flops(tmp_path, rule):
    (tmp_path / "own.py").write_text(f"def mod(b, h, q, k):\n    return {rule}\n")
    keys = [*FIXED, "model.layer_pattern=[]"]
    with_mod, plain = (
        Flops(GPT(load_config("tiny", keys + more).model, 257), 48).of(np.array([48]))
        for more in ([f"model.attention.mask_mod={tmp_path}/own.py:mod"], [])
    )
    q, k = np.arange(48)[:, None], np.arange(48)
    assert plain - with_mod == pytest.approx(2 * 12 * 32 * ((q >= k) & ~eval(rule, {"q": q, "k": k})).sum(), rel=0.01)


def test_the_time_left_leaves_out_compilation_and_includes_validation():
    now = [0.0]
    pace = Pace(lambda: now[0])
    for step in range(1, 23):
        now[0] += 100 if step <= 2 else 2
        if step % 10 == 0:
            with pace.paused():
                now[0] += 10
        metrics = pace.add_step(Work(8, {"tokens": 8}, 6e12, 12e12), 122 - step)
    assert metrics == {"tokens_per_second": 4, "tflops_per_second": 3, "mfu": 0.25, "seconds_left": 300}


def logged_by_wandb(folder):
    """Reads the records of offline runs, which W&B frames as LevelDB's log does. These are all in the first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        content, place = path.read_bytes(), 7
        while place + 7 < min(len(content), 32768) and content[place + 6] == 1:
            size = int.from_bytes(content[place + 4 : place + 6], "little")
            record, place = Record.FromString(content[place + 7 : place + 7 + size]), place + 7 + size
            if items := record.history.item:
                yield path.stem, {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_trackers_get_the_metrics_of_a_run_that_is_stopped_and_resumed(run, stop_at, tmp_path, monkeypatch, capsys):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    for name, value in (settings | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    keys = ["train.tensorboard=true", "train.wandb_project=test", "train.peak_tflops=0.5"]
    try:
        stop_at(3, *keys)
        assert run(*RUN, *keys) == 0
    finally:
        wandb.teardown()
    out = tmp_path / "out"
    assert column(out, "mfu") == pytest.approx([2 * rate for rate in column(out, "tflops_per_second")])
    assert (
        column(out, "seconds_left")[-1] == 0 and "00:00 left" in (shown := capsys.readouterr().err) and "MFU" in shown
    )

    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(column(out, "loss"))
    assert [each.value for each in events.Scalars("val_loss")] == pytest.approx(column(out, "val_loss")[-1:])
    runs, records = zip(*logged_by_wandb(out), strict=True)
    assert [(x["step"], x["loss"]) for x in records] == list(enumerate(column(out, "loss"), 1)) and len(set(runs)) == 1

    assert run("train.steps=1", "train.checkpoint_dir=other") == 0
    assert (out / "earlier/1/tensorboard").is_dir() and not (out / "wandb_id.txt").exists()


def test_a_run_that_lost_its_output_folder_continues_its_wandb_run_and_a_new_one_does_not(run, stop_at, monkeypatch):
    wandb = mock.Mock(Error=LookupError)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    keys = ["train.wandb_project=test", "train.checkpoint_dir=kept"]
    stop_at(3, *keys)
    shutil.rmtree("out")
    assert run(*RUN, *keys) == 0
    for path in Path("kept").glob("step-*"):
        shutil.rmtree(path)
    assert run(*RUN, *keys, "train.steps=1") == 0
    first, resumed, new = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == resumed != new


def test_a_tracker_that_is_not_installed_is_named_before_the_first_step(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run("train.wandb_project=test") == 1
    assert "train.wandb_project needs the wandb extra" in capsys.readouterr().err and not Path("out").exists()
