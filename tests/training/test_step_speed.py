"""The settings that make a step faster give the plain step's results, and save the work that they promise to."""

import numpy as np
import pytest

from megattn.backends.blockwise import passes
from megattn.training.data.balance import attention_cost, balanced_order
from megattn.training.data.rows import PackedRows
from megattn.training.data.store import TokenStore

from .runs import VARIED, assert_same_metrics, losses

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
    assert counts == [6, 12, 6]  # three steps of two layers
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
