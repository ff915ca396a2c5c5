"""Mixes keep their weights and resume exactly, and each validation set has a loss of its own."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from chats import load, stored_texts, write_lines
from runs import RUN, column, write_records

from megattn.common.errors import InputError
from megattn.config.loader import dump_config
from megattn.data.rows import NO_TARGET
from megattn.training.run_config import load_config

MIX = ["data.path=null", "data.mix.cubes={path: varied.jsonl, weight: 3}", "train.batch_size=4"]
MIX += ["data.mix.sums={path: sums.jsonl, weight: 1, prompt_key: q, completion_key: a}"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("sums.jsonl", [{"q": f"{n} + {n}?", "a": f" It is {2 * n}."} for n in range(80)])


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.25, 0.05), (1, 30, 2)])
def test_the_shares_of_tokens_follow_the_weights(weights):
    """Each set has its own letter. The set c is so small that a third of its rows is padding."""
    sizes = {"a": range(1, 200), "b": range(90, 95), "c": [20, 20]}
    for letter, lengths in sizes.items():
        write_records(Path(f"{letter}.jsonl"), [letter * length for length in lengths])
    sets = [f"data.mix.{x}={{path: {x}.jsonl, weight: {weight}}}" for x, weight in zip(sizes, weights, strict=True)]
    for first in (0, 10**12):
        batch = load("data.seq_length=32", *sets).rows.batch(first, 1500)
        counts = Counter()
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True):
            counts[chr(min(inputs.min(), targets[0]))] += (targets != NO_TARGET).sum()
        shares = [counts[letter] / counts.total() for letter in sizes]
        assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.002)
    assert (load("data.seq_length=32", *sets[::-1]).rows.batch(first + 700, 9).inputs == batch.inputs[700:709]).all()


def test_a_mix_serves_each_sets_rows_in_that_sets_own_order():
    for letter in "ab":
        write_records(Path(f"{letter}.jsonl"), [f"{letter}{n}" * 9 for n in range(40)])
    mix = load("data.seq_length=32", "data.mix.a={path: a.jsonl, weight: 2}", "data.mix.b={path: b.jsonl, weight: 1}")
    rows = mix.rows.batch(0, 90).inputs
    for letter, count in (("a", 60), ("b", 30)):
        alone = load("data.seq_length=32", f"data.path={letter}.jsonl").rows.batch(0, count).inputs
        assert rows[(rows == ord(letter)).any(1)].tolist() == alone.tolist()


def test_a_stopped_mix_resumes_with_equal_losses_and_refuses_other_weights(run, stop_at, tmp_path, capsys):
    assert run(*RUN, *MIX, "output_dir=whole") == 0
    assert "data.mix.cubes: 75.0% of the mix's tokens" in capsys.readouterr().out
    stop_at(3, *MIX)
    assert run(*RUN, *MIX, "data.mix.sums.weight=2") == 1
    assert re.search(r'data.mix was .*"sums": 1.0}, not .*"sums": 2.0', capsys.readouterr().err)
    assert run(*RUN, *MIX) == 0
    for key in ("loss", "tokens/cubes", "tokens/sums", "loss_tokens", "val_loss/cubes", "val_loss/sums"):
        assert column(tmp_path / "out", key) == column(tmp_path / "whole", key) and column(tmp_path / "out", key)[-1]


def test_each_validation_set_has_the_loss_that_it_has_alone(run, tmp_path):
    write_records(Path("words.jsonl"), [f"word number {n}" for n in range(20)])
    sets = {"words": "words.jsonl", "sums": "{path: sums.jsonl, prompt_key: q, completion_key: a}"}
    base, alone = ["data.validation_fraction=0", "train.steps=1"], {}
    for name, entry in sets.items():
        assert run(*base, f"data.validation.{name}={entry}") == 0
        (alone[f"val_loss/{name}"],) = column(tmp_path / "out", "val_loss")
    assert run(*base, *(f"data.validation.{name}={entry}" for name, entry in sets.items())) == 0
    record = json.loads(Path("out/metrics.jsonl").read_text())
    assert {key: record[key] for key in alone} == alone and len(set(alone.values())) == 2
    assert record["val_loss"] == pytest.approx(sum(alone.values()) / 2)


def test_no_set_validates_on_what_another_trains_on():
    texts = [f"document {n:03}" for n in range(100)]
    for name, part in {"a": texts[:60], "b": texts[30:90], "c": texts[80:]}.items():
        write_records(Path(f"{name}.jsonl"), part)
    sets = [f"data.mix.{name}={{path: {name}.jsonl, weight: 1}}" for name in "ab"]
    data = load(*sets, "data.validation.c=c.jsonl", "data.validation_fraction=0.5")
    trained = {text for rows in data.training.values() for text in stored_texts(rows)}
    for name, own in {"a": texts[:60], "b": texts[30:90], "c": texts[80:]}.items():
        assert set(stored_texts(data.validation[name])) == set(own) - trained
    with pytest.raises(InputError, match=r"every document of data\.validation\.x\.path a\.jsonl is also trained on"):
        load("data.path=[a.jsonl,b.jsonl]", "data.validation.x=a.jsonl")
    Path("book.txt").write_text("one long document " * 20)  # Training has only its beginning.
    with pytest.raises(InputError, match="is also trained on"):
        load("data.path=book.txt", "data.validation.x=book.txt", "data.validation_fraction=0.1")


def test_the_saved_config_holds_the_sets():
    config = load_config("tiny", [*MIX, "data.validation.x=[a,b]", "data.mix.cubes=null"])
    Path("saved.yaml").write_text(dump_config(config))
    assert load_config("saved.yaml") == config
    assert list(config.data.training_sets()) == ["sums"] and config.data.has_conversations


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.mix.a.path=x", "data.mix.a.weight is required"),
        ("data.mix.a.path=x data.mix.a.weight=0", "data.mix.a.weight must be a positive"),
        ("data.mix.a.path=x data.mix.a.wieght=1", "data.mix.a.wieght is an unknown key; did you mean weight"),
        ("data.mix.a.path=x data.mix.a.weight=1 data.path=y", "set data.path=null"),
        ("data.validation.path=x", "give each set a name"),
        ("data.validation.held_out=x", "rename it"),
        ("data.validation.a.path=x data.validation.a.weight=1", "weight is an unknown key"),
        ("data.path=x data.prompt_key=q", "set both, or neither"),
        ("data.path=x data.text_key=body data.messages_key=m", "data.text_key and messages_key both"),
        ("data.messages_key=m", "no path is"),
        ("data.mix.a.path=gone data.mix.a.weight=1", "data.mix.a.path gone is no file"),
        ("train.decay_steps=5", "set train.schedule=wsd"),
        ("train.schedule=wsd train.decay_steps=181", "does not fit into train.steps 200"),
    ],
)
def test_bad_keys_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load(*overrides.split())
