"""The settings that make a step faster give the plain step's results, and save the work that they promise to."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from runs import VARIED, assert_same_metrics, losses

from megattn.backends.blockwise import passes
from megattn.common.errors import InputError
from megattn.data.rows import PackedRows, attention_cost, balanced_order
from megattn.data.store import TokenStore
from megattn.models.gpt import GPT, Block
from megattn.training import runtimes
from megattn.training.run_config import load_config

KEEP = ["model.recompute=true", "model.keep_attention=true"]


def test_keeping_attention_halves_its_forward_passes_and_changes_no_bit(run, tmp_path, monkeypatch):
    shared = [VARIED, "data.validation_fraction=0", "model.attention.attention_dropout=0.1"]
    shared += ["model.attention.score_mod=relative_bias", "model.attention.learnable_sinks=true"]
    calls, counts, forward = [], [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda call: calls.append(None) or forward(call))
    for name, settings in (("plain", []), ("all", KEEP[:1]), ("kept", KEEP)):
        assert run(*shared, *settings, f"output_dir={name}") == 0
        counts.append(len(calls))
        calls.clear()
    assert counts == [8, 14, 8]  # three steps of two layers, and the check of the last weights
    assert losses(tmp_path / "kept") == losses(tmp_path / "plain")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (KEEP[1:], "keep_attention is true, but recompute is false"),
        ([*KEEP, "model.attention.backend=reference"], "needs the back end pallas or blockwise"),
    ],
)
def test_keeping_attention_is_refused_where_it_would_do_nothing(run, capsys, settings, words):
    assert run(*settings) == 1
    assert words in capsys.readouterr().err


def test_balanced_rows_give_the_same_steps(run, tmp_path):
    shared = [VARIED, "train.batch_size=8", "train.accumulation_steps=4"]
    assert run(*shared, "output_dir=plain") == run(*shared, "train.balance_rows=true") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "plain", rel=1e-5)


def web_rows(length, count):
    lengths = 1 + np.random.default_rng(0).lognormal(6.05, 1.0, count * length // 600).astype(np.int64)
    tokens = np.broadcast_to(np.uint8(1), lengths.sum())
    return PackedRows(TokenStore(tokens, lengths.cumsum() - lengths, lengths, 0), length, seed=0)


def test_a_rows_cost_is_its_number_of_visible_pairs():
    rows = web_rows(700, 6)
    for index in range(2 * rows.per_epoch):  # with each epoch's short last row
        ids = rows.batch(index, 1).segment_ids[0]
        back = np.arange(700)[:, None] - np.arange(700)
        causal = (ids[:, None] == ids) & (ids >= 0) & (back >= 0)
        assert (
            attention_cost(rows.document_lengths(index), [np.inf, 99]) == causal.sum() + (causal & (back < 100)).sum()
        )


def waiting(length, parts, rows_per_chip, chips=64, steps=20):
    """The slowest chip's pairs over the mean, in the order of the data and in the balanced order."""
    size = parts * rows_per_chip * chips
    rows, slowest, total = web_rows(length, steps * size), np.zeros(2), 0
    for first in range(0, steps * size, size):
        costs = np.array([attention_cost(rows.document_lengths(first + row), [np.inf]) for row in range(size)])
        order = balanced_order(costs, parts, chips)
        assert sorted(order.ravel()) == list(range(size))
        slowest += [x.reshape(parts, chips, -1).sum(2).max(1).sum() for x in (costs, costs[order])]
        total += costs.sum() / chips
    return slowest / total


@pytest.mark.parametrize(
    ("length", "parts", "rows_per_chip"), [(8192, 4, 1), (32768, 4, 1), (8192, 2, 2), (8192, 1, 4)]
)
def test_the_slowest_chip_comes_closer_to_the_mean(length, parts, rows_per_chip):
    before, after = waiting(length, parts, rows_per_chip)
    assert after - 1 < 0.8 * (before - 1)


@pytest.mark.parametrize("model", [[], ["model.tie_embeddings=true", "model.logit_softcap=0.5"]])
def test_a_loss_in_chunks_gives_the_same_steps_from_fewer_logits(run, tmp_path, monkeypatch, model):
    shared, logits, sizes = [VARIED, "model.init_std=0.1", *model], GPT.logits, set()
    assert run(*shared, "output_dir=plain") == 0
    monkeypatch.setattr(GPT, "logits", lambda self, x, weight: sizes.add(x.shape[1]) or logits(self, x, weight))
    assert run(*shared, "train.loss_chunks=3") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "plain", rel=1e-5)
    assert sizes == {16}


def test_a_bfloat16_residual_stream_stays_close_to_a_float32_one(run, tmp_path, monkeypatch):
    shared, forward, dtypes = [VARIED, "train.precision=bfloat16", "model.post_norms=true"], Block.forward, []
    monkeypatch.setattr(Block, "forward", lambda self, x, *rest: dtypes.append(x.dtype) or forward(self, x, *rest))
    assert run(*shared, "output_dir=plain") == 0
    assert set(dtypes) == {torch.float32}
    dtypes.clear()
    assert run(*shared, "train.bfloat16_residual=true", "train.loss_chunks=2") == 0
    assert set(dtypes) == {torch.bfloat16}
    assert_same_metrics(tmp_path / "out", tmp_path / "plain", rel=2**-7)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["train.bfloat16_residual=true"], "bfloat16_residual is true, but train.precision is float32"),
        (["model.keep_outputs=true"], "keep_outputs is true, but recompute is false"),
        (["train.loss_chunks=5"], "train.loss_chunks 5 x mesh.context 1 must divide data.seq_length 48"),
        (["mesh.context=2", "mesh.context_chunk_size=128"], "needs a data.seq_length that is a multiple of 512"),
        (["mesh.context_chunk_size=100"], "mesh.context_chunk_size must be a positive multiple of 128"),
        (["train.compiler_flags={--xla_x: 1}"], "write a flag's name without dashes"),
        (["train.compiler_flags.xla_x=[1,2]"], "train.compiler_flags.xla_x must be a number"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(run, capsys, settings, words):
    assert run(*settings) == 1
    assert words in capsys.readouterr().err


class Loaded(Exception):
    pass


def flags_at_start(monkeypatch, chip, environment, *overrides):
    """Returns the flags that libtpu would find when the trainer loads it."""
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", environment)
    monkeypatch.setattr(runtimes, "has_tpu", lambda: True)
    monkeypatch.setattr(runtimes, "attached_tpu", lambda: chip)
    monkeypatch.setattr(runtimes, "prepare_xla", mock.Mock(side_effect=Loaded))
    with pytest.raises(Loaded):
        runtimes.start_runtime(load_config("tiny", ["device=xla", *overrides]))
    return os.environ["LIBTPU_INIT_ARGS"].split()


def test_the_trainer_sets_its_chips_flags_which_the_config_and_the_environment_override(monkeypatch):
    limit, spmem, key = "xla_tpu_scoped_vmem_limit_kib", "xla_sc_disjoint_spmem", "train.compiler_flags"
    own = flags_at_start(monkeypatch, "v6e", "")
    assert {f"--{limit}=98304", f"--{spmem}=false"} < set(own) and flags_at_start(monkeypatch, "v5p", "") == []
    changed = flags_at_start(monkeypatch, "v6e", f"--{limit}=5 --bare", f"{key}.{spmem}=null", f"{key}.xla_new=true")
    rest = [flag for flag in own if limit not in flag and spmem not in flag]
    assert changed == [f"--{limit}=5", "--bare", *rest, "--xla_new=true"]
    with pytest.raises(InputError, match=f"{key}.{limit} is 6, but LIBTPU_INIT_ARGS sets it to 5"):
        flags_at_start(monkeypatch, "v6e", f"--{limit}=5", f"{key}.{limit}=6")


@pytest.mark.parametrize(("libtpu", "count"), [("0.0.21", 9), ("0.0.21.1", 9), ("0.0.17", 1), ("0.0.34", 1)])
def test_the_sparse_cores_flags_come_whole_and_only_with_the_libtpu_that_has_run_them(libtpu, count, monkeypatch):
    monkeypatch.setattr("megattn.hardware.versions.installed", lambda: {"libtpu": libtpu})
    flags = flags_at_start(monkeypatch, "v6e", "")
    assert len(flags) == count and ("--2a886c8_chip_config_name=megachip_tccontrol" in flags) == (count > 1)


def test_a_run_without_a_tpu_says_that_it_uses_no_flags(run, capsys):
    assert run("train.steps=1", "train.compiler_flags.xla_new=1") == 0
    assert "which this run does not use" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["model.recompute=false", "train.precision=float32"])
def test_a_key_that_conflicts_with_a_shipped_one_is_refused(change):
    with pytest.raises(InputError, match=r"keep_attention|keep_outputs|bfloat16_residual"):
        load_config("gemma2_9b", [change])


def test_a_speedup_that_the_user_names_is_still_refused():
    with pytest.raises(InputError, match="keep_attention is true, but recompute is false"):
        load_config("llama3_8b", ["model.recompute=false", "model.keep_attention=true"])


def test_a_key_means_the_same_in_a_file_and_on_the_command_line(tmp_path):
    (path := tmp_path / "own.yaml").write_text("extends: llama3_8b_128k\nseed: 3\n")
    assert load_config(str(path)) == load_config("llama3_8b_128k", ["seed=3"])
    assert load_config(str(path)).train.bfloat16_residual
    assert load_config("sparse_8b_128k").mesh.context_strategy == "all_gather"


def test_a_resumed_run_keeps_the_residual_stream_that_it_began_with(run):
    def is_narrow(folder):
        return load_config("llama3_8b", [f"output_dir={folder}"], may_resume=True).train.bfloat16_residual

    shared = "train.steps=1", "train.checkpoint_every=1", "train.precision=bfloat16"
    assert run(*shared, "output_dir=wide") == run(*shared, "train.bfloat16_residual=true") == 0
    folders = "new", "out", "wide", Path(__file__).parents[1] / "compatibility/format_1"
    assert [is_narrow(folder) for folder in folders] == [True, True, False, False]
