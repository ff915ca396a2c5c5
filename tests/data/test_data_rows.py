import ast
import itertools
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megattn.common.errors import InputError
from megattn.config.data import DataConfig
from megattn.data import corpus
from megattn.data.rows import NO_TARGET, PackedRows
from megattn.data.store import TokenStore, tokenize
from megattn.data.tokenizer import load_tokenizer

TEXTS = ["déjà vu\nline two\n", "a line separator \u2028 is no new record"]


def read(path, **settings):
    return list(corpus.documents(DataConfig(path=str(path), **settings), path.parent / "output"))


def numbered_store(lengths):
    """Token i is i + 1, so each one tells where it came from. The separator is 0."""
    lengths = np.array(lengths)
    return TokenStore(np.arange(lengths.sum()) + 1, lengths.cumsum() - lengths, lengths, separator=0)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 25), st.integers(0, 3))
def test_an_epoch_predicts_each_token_once_and_from_its_own_document(lengths, length, epoch):
    rows = PackedRows(numbered_store(lengths), length, seed=1)
    batch = rows.batch(epoch * rows.per_epoch, rows.per_epoch)
    owner = [None, *(document for document, size in enumerate(lengths) for _ in range(size))]
    assert sorted(batch.targets[batch.targets != NO_TARGET]) == list(range(1, sum(lengths) + 1))
    for inputs, targets, ids, positions in zip(*batch, strict=True):
        assert ((ids < 0) == (targets == NO_TARGET)).all()
        for i in np.flatnonzero(ids >= 0):
            assert inputs[i] == (targets[i] - 1 if owner[targets[i] - 1] == owner[targets[i]] else 0)
            assert positions[i] == (ids[:i] == ids[i]).sum()
            assert all((ids[j] == ids[i]) == (owner[targets[j]] == owner[targets[i]]) for j in range(i))


def test_rows_depend_on_the_seed_and_index_alone():
    store = numbered_store(range(1, 30))
    whole = PackedRows(store, 16, seed=3).batch(0, 90).targets
    assert (PackedRows(store, 16, seed=3).batch(50, 20).targets == whole[50:70]).all()
    assert (PackedRows(store, 16, seed=4).batch(0, 90).targets != whole).any()
    assert (whole[:28] != whole[28:56]).any()  # an epoch is 28 rows


def test_two_hosts_read_only_their_own_rows_and_together_each_token_once():
    class Watched:
        def __getitem__(self, span):
            seen.update(range(span.start, span.stop))
            return np.arange(span.start, span.stop)

    shares = []
    for held in (np.arange(8) < 4, np.arange(8) >= 4):
        seen, rows = Counter(), PackedRows(TokenStore(Watched(), np.arange(64) * 5, np.full(64, 5), 0), 5, seed=2)
        targets = np.concatenate([rows.batch(first, 8, held=held).targets[held] for first in range(0, 64, 8)])
        assert seen == Counter(targets.ravel().tolist())
        shares.append(seen)
    assert shares[0] + shares[1] == Counter(range(320))


def test_targets_are_counted_without_reading_them():
    rows = PackedRows(numbered_store([7, 30, 2]), 8, seed=0)
    for first in range(12):
        assert rows.count_targets(first, 3) == (rows.batch(first, 3).targets != NO_TARGET).sum()


@pytest.mark.parametrize("lengths", [[1000], [10] * 100, [1, 700, 299]])
def test_validation_takes_its_share_and_nothing_that_is_trained_on(lengths):
    parts = [PackedRows(part, 1000, 0).batch(0, 1).targets for part in numbered_store(lengths).split(0.125)]
    training, validation = (Counter(part[part != NO_TARGET].tolist()) for part in parts)
    assert validation.total() == 125
    assert training + validation == Counter(range(1, 1001))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_read_the_same_however_they_were_saved(encoding, tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    records = "\n\n".join(json.dumps({"id": 1, "body": text}, ensure_ascii=False) for text in TEXTS)
    for name, text in {"a.JSONL": records + "\n \n", "b.TXT": TEXTS[0], "c.txt": "\n", "._b.txt": "junk"}.items():
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read(folder, text_key="body") == [*TEXTS, TEXTS[0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: Unterminated"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no key 'text'; set data.text_key to one of \['body'\]"),
        ("a.jsonl", b'{"text": 7}', "must hold a string, got 7"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "stands 2 times"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.json", b'["a"]', "item 1: each item of the array must be one JSON object"),
        ("a.txt", "fine\ncafé\n".encode("latin-1"), "a.txt, line 2: not utf-8 text"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "not utf-16 text"),
        ("a.txt", b"some text\0", "line 1: .*remove its NUL"),
        ("a.txt", b" \n", "corpus is empty"),
        ("a.npy", b"a\0b\0", ".npy files are not supported"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        tokenize(read(tmp_path / name), load_tokenizer("bytes"))


def test_a_run_does_not_read_its_own_output(tmp_path):
    with pytest.raises(InputError, match=r"inside data\.path"):
        list(corpus.documents(DataConfig(path=str(tmp_path)), tmp_path / "runs"))


def test_the_default_corpus_is_whole_definitions(tmp_path):
    documents = list(itertools.islice(corpus.documents(DataConfig(), tmp_path), 200))
    assert len(documents) == 200
    for document in documents:
        (definition,) = ast.parse(document).body
        assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)


def test_bytes_are_stored_with_a_separator():
    store = tokenize(["é", "ab"], load_tokenizer("bytes"))
    assert (store.tokens.tolist(), store.starts.tolist()) == ([0xC3, 0xA9, 256, 97, 98, 256], [0, 3])


def test_a_hugging_face_tokenizer_with_ids_beyond_16_bits(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="w99999").save_pretrained(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenize(["w5 w69999", "w7"], tokenizer).tokens.tolist() == [5, 69_999, 70_000, 7, 70_000]
    assert (tokenizer.vocab_size, tokenizer.decode([5, 7])) == (70_001, "w5 w7")


def test_tokenizing_ten_times_the_text_takes_no_more_memory():
    def peak(books):
        tracemalloc.start()
        store = tokenize(("x" * 500_000 + str(number) for number in range(books)), load_tokenizer("bytes"))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(store.lengths) == books
        return most

    assert peak(80) < 1.2 * peak(8)
