"""Validation data is never trained on, and the runs of earlier releases keep the split that they began with."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import column, write_megatron, write_records

from megattn.cli import main
from megattn.data.load import load_data
from megattn.data.store import TokenStore
from megattn.data.validation import hold_out
from megattn.training.run_config import load_config

TEXTS = [f"{n:03} is a document, {'and it goes on ' * (n % 5)}until {n:03}" for n in range(120)]
STORED = Path(__file__).parents[1] / "compatibility/split_1"


def pieces(store):
    return [
        store.tokens[start : start + size].tolist() for start, size in zip(store.starts, store.lengths, strict=True)
    ]


def store_of(documents):
    lengths = np.array([len(document) for document in documents])
    return TokenStore(np.concatenate(documents), lengths.cumsum() - lengths, lengths, separator=0)


def texts_in(store):
    return [bytes(token for token in piece if token < 256).decode() for piece in pieces(store)]


@pytest.mark.parametrize(
    ("path", "copies"),
    [
        ("a/x.jsonl", 1),
        ("[a,a,a]", 3),
        ("[a,a/x.jsonl]", 2),
        ("[a,link.jsonl]", 2),
        ("[a,reversed.jsonl]", 2),
        ("thrice.jsonl", 3),
        ("[narrow,wide]", 2),
    ],
)
def test_no_copy_of_a_validation_document_is_trained_on(tmp_path, monkeypatch, path, copies):
    monkeypatch.chdir(tmp_path)
    for name, texts in {"a/x": TEXTS, "reversed": TEXTS[::-1], "thrice": TEXTS * 3}.items():
        write_records(Path(f"{name}.jsonl"), texts)
    Path("link.jsonl").symlink_to("a/x.jsonl")
    for name, dtype in {"narrow": np.uint16, "wide": np.int32}.items():
        write_megatron(Path(name), [[[*text.encode(), 256]] for text in TEXTS], dtype)
    data = load_data(load_config("tiny", [f"data.path={path}", "data.validation_fraction=0.1"]))
    training, validation = texts_in(data.rows.store), texts_in(data.held_out.store)
    assert set(validation) <= set(TEXTS) and 6 <= len(set(validation)) <= 14
    assert not {text[:3] for text in validation} & {text[:3] for text in training}
    counts = Counter(training)
    assert sum(counts[text] == copies for text in TEXTS) >= len(TEXTS) - len(set(validation)) - 1


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 4)), min_size=1, max_size=30),
    st.sampled_from([0.02, 0.1, 0.5]),
    st.sampled_from([1, 2]),
)
def test_no_validation_token_is_trained_on(sizes_and_copies, fraction, version):
    """Each token tells its document and its place, so a leak is a token that both parts have."""
    originals = [100 * number + np.arange(size) for number, (size, _) in enumerate(sizes_and_copies)]
    store = store_of([x for x, (_, copies) in zip(originals, sizes_and_copies, strict=True) for _ in range(copies)])
    *parts, remark = hold_out(store, fraction, version)
    training, validation = ({token for piece in pieces(part) for token in piece} for part in parts)
    assert not training & validation
    assert parts[1].size <= max(fraction * store.size, 1)
    if version > 1 and len(originals) > 1:
        assert 2 * parts[1].size >= int(fraction * sum(map(len, originals)))
    shares_a_document = bool({token // 100 for token in training} & {token // 100 for token in validation})
    assert shares_a_document == ("the end of a document" in (remark or ""))
    assert (not validation) == ("no validation" in (remark or ""))


def test_documents_that_differ_in_one_token_are_no_copies():
    store = store_of([np.r_[number, np.zeros(49, int)] for number in range(100)])
    training, validation, remark = hold_out(store, 0.1)
    assert (len(training.starts), len(validation.starts), remark) == (90, 10, None)


def test_one_long_document_is_cut_at_the_same_place_in_every_copy():
    training, validation, _ = hold_out(store_of([np.arange(1000)] * 3), 0.02)
    assert (pieces(training), pieces(validation)) == ([list(range(980))] * 3, [list(range(980, 1000))])


def test_one_document_in_very_many_copies_stays_whole_and_gets_no_validation():
    training, validation, remark = hold_out(store_of([np.arange(1000)] * 100), 0.02)
    assert (pieces(training), pieces(validation)) == ([list(range(1000))] * 98, []) and "no validation" in remark


def test_a_large_corpus_without_copies_is_only_sampled():
    class Watched:
        def take(self, positions):
            return positions

        def __getitem__(self, span):
            raise AssertionError("a document was read whole")

    count = 100_000
    assert hold_out(TokenStore(Watched(), np.arange(count) * 10**6, np.full(count, 10**6), 0), 0.01)[1].size == 10**9


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Never rewrite these files. The checkpoints and the metrics of the whole runs are from 6d2b7b5."""
    shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    return {name: json.loads(Path(name, "metrics.json").read_text()) for name in ("clean", "copies")}


def test_an_earlier_run_resumes_twice_with_the_same_numbers(stored):
    command = ["train", "run.yaml", "train.checkpoint_dir=clean"]
    assert main([*command, "train.steps=3"]) == main(command) == 0
    for key in ("loss", "val_loss"):
        assert column(Path("out"), key) == pytest.approx(stored["clean"][key][2:], rel=1e-5)


def test_a_new_run_on_clean_data_trains_as_the_earlier_one_did(stored):
    Path("texts/README.md").rename("texts/R.md")  # That release trained on a README.
    assert main(["train", "run.yaml"]) == 0
    assert column(Path("out"), "loss") == pytest.approx(stored["clean"]["loss"], rel=1e-5)


def test_an_earlier_run_that_trained_on_its_validation_data_resumes_without_it(stored, capsys):
    assert (
        main(
            [
                "train",
                "run.yaml",
                "train.checkpoint_dir=copies",
                "data.path=[texts/b.jsonl,texts/b.jsonl,texts/b.jsonl]",
                "data.validation_fraction=0.05",
            ]
        )
        == 0
    )
    assert column(Path("out"), "loss") == pytest.approx(stored["copies"]["loss"][2:], rel=1e-5)
    assert column(Path("out"), "val_loss") == [None] * 3 and all(stored["copies"]["val_loss"])
    assert "There is no validation" in capsys.readouterr().out
