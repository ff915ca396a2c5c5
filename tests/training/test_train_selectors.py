"""Runs whose layers choose their blocks."""

import json

import pytest
import torch
from published_models import TOKENS, gap, started_from
from runs import FIXED, INDEXER, MOBA, SELECTORS, TUNE, VARIED, assert_same_metrics, column
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megattn import swap
from megattn.cli import main
from megattn.estimator.step.report import _describe_selector
from megattn.layers.selectors import scores
from megattn.training.run_config import load_config

RUN = [VARIED, SELECTORS, "model.init_std=0.1", "train.eval_batches=1"]
KEY = "model.attention.selector"


def test_the_indexer_learns_and_no_way_of_computing_a_step_changes_the_run(run, tmp_path, monkeypatch):
    calls, choose = [], scores._choose
    monkeypatch.setattr(scores, "_choose", lambda *arguments: calls.append(1) or choose(*arguments))
    assert run(*RUN, "train.steps=12", "train.accumulation_steps=2", "output_dir=plain") == 0
    first, *_, last = column(tmp_path / "plain", "indexer_loss")
    assert last < 0.8 * first
    plain = len(calls)
    kept = "model.recompute=true", "model.keep_attention=true", "train.accumulation_steps=2"
    assert run(*RUN, "train.steps=12", *kept, "output_dir=kept") == 0
    assert len(calls) == 2 * plain
    assert run(*RUN, "train.steps=12", "model.recompute=true", "sample.tokens=30") == 0
    for other in ("kept", "out"):
        assert_same_metrics(tmp_path / other, tmp_path / "plain", rel=1e-3)


def test_a_run_resumes_only_with_its_selector_and_exports_it(run, tmp_path, capsys):
    command = [VARIED, "model.layer_pattern=[]", "train.checkpoint_every=3", f"{KEY}={json.dumps(MOBA)}"]
    assert run(*command) == run(*command, "train.steps=4") == 0
    for change in (f"{KEY}.blocks=4", f"{KEY}=null"):
        assert run(*command, "train.steps=5", change) == 1
        assert f"{KEY} was {{" in capsys.readouterr().err
    assert load_config("out/resolved.yaml").model == load_config("tiny", [*FIXED, *command]).model
    assert main(["export", "out", "exported"]) == 0
    model = AutoModelForCausalLM.from_pretrained("exported")
    assert all("selector" in layer.overrides for layer in swap.report(model).layers)
    assert gap(model, started_from("out"), TOKENS % 257) < 2e-4


def test_new_indexers_learn_beside_a_dense_model_without_changing_it(run, tmp_path, capsys):
    assert run(VARIED, "model.layer_pattern=[]", "train.checkpoint_every=3", "output_dir=dense") == 0
    start = ["train", "tiny", *TUNE, "model.init_from=dense", "train.clip_grad=null"]
    assert main([*start, "output_dir=plain"]) == 0
    assert main([*start, f"{KEY}={json.dumps(INDEXER | {'blocks': 6})}", "output_dir=warm"]) == 0
    assert "The indexers of 2 layers are new" in capsys.readouterr().out
    assert column(tmp_path / "warm", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-6)

    sparse = ["train", "tiny", *TUNE, "model.init_from=warm"]
    assert main([*sparse, f"{KEY}.blocks=2", "train.lr=1e-12"]) == 0
    assert "are new" not in capsys.readouterr().out
    assert main(["export", "warm", "before"]) == main(["export", "out", "after"]) == 0
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    torch.testing.assert_close(after, before)
    assert before["model.blocks.0.attention.indexer.k_norm.weight"].float().mean() == pytest.approx(1, abs=0.05)
    assert main([*sparse, f"{KEY}=null", "output_dir=none"]) == 1
    assert "no place for blocks.0.attention.indexer" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_other_strategies_are_refused(run, capsys, strategy):
    assert run(*RUN, "mesh.context=2", f"mesh.context_strategy={strategy}") == 1
    assert f"context_strategy {strategy} does not work with a selector: use all_gather" in capsys.readouterr().err


def test_plot_and_check_give_the_share_of_pairs(run, tmp_path, capsys):
    """One document of 48 tokens sees 12 * 13 / 2 pairs in its first three blocks, and 42 in each of the nine others."""
    (tmp_path / "long.txt").write_text("".join(map(str, range(9000))))
    keys = [*FIXED, "data.path=long.txt", "model.layer_pattern=[]", f"{KEY}={json.dumps(MOBA)}"]
    assert main(["plot", "tiny", *keys]) == 0
    assert f"moba's; (causal() & selected(<3 indices>, 4)): {456 / 48**2:.1%} of pairs" in capsys.readouterr().out
    selector = load_config("tiny", keys).model.attention.selector
    assert f"{456 / (48 * 49 / 2):.1%} of the causal pairs" in _describe_selector(selector, 48)
