"""Files that are ordinary but easy to misread, and the limits of each reader."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pytest
from chats import chat, load, stored_texts, write_lines

from megattn.common import files
from megattn.common.errors import InputError
from megattn.data import conversations, encoding
from megattn.data.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "want"),
    [
        ("a.csv", "text\none,\ntext\na, b\n", ["one,", "text", "a, b"]),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said\n2\tno\n', ['"Yes," she said', "no"]),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tbetween\n3\tclosed"\n', ['"open', "between", 'closed"']),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
        ("a.jsonl", '{"text": null}\n{"text": "one"}\n', ["one"]),
        ("a.json", '{"data": [{"text": "one"}, {"text": "two"}]}', ["one", "two"]),
        ("a.json", '{\n  "text": "one"\n}\n{\n  "text": "two"\n}', ["one", "two"]),
        ("chat-1-of-20240101123.jsonl", '{"text": "one"}\n', ["one"]),
    ],
)
def test_a_file_gives_what_its_writer_meant(name, content, want):
    Path("data").mkdir()
    Path("data", name).write_text(content)
    assert stored_texts(load("data.path=data").rows) == want


def test_an_arrow_stream_that_is_cut_between_batches_is_refused():
    batch, content = pa.record_batch({"text": ["one"]}), io.BytesIO()
    with pa.ipc.new_stream(content, batch.schema) as writer:
        writer.write_batch(batch)
        Path("a.arrow").write_bytes(content.getvalue())
    with pytest.raises(InputError, match="cut short"):
        load("data.path=a.arrow")


@pytest.mark.parametrize("depth", [70, 100_000])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deep_nesting_is_refused(name, depth):
    record = f'{{"text": {"[" * depth}{"]" * depth}}}'
    Path(name).write_text(f"[{record}]" if name == "a.json" else record)
    with pytest.raises(InputError, match=f"{name}, .*(nested more than 64|recursion)"):
        load(f"data.path={name}")


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MOST_CHARACTERS", 100)
    write_lines("a.jsonl", [{"text": "one"}, {"text": "x" * 200}])
    with pytest.raises(InputError, match=r"a\.jsonl, line 2.*100 characters"):
        load("data.path=a.jsonl")


def test_a_conversation_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(conversations, "MOST_MESSAGES", 3)
    write_lines("a.jsonl", [{"messages": chat(*"QAQA")}])
    with pytest.raises(InputError, match="4 messages, and the limit is 3"):
        load("data.path=a.jsonl", "data.messages_key=messages")


@pytest.fixture
def pieces():
    """A folder that has only SentencePiece's own file."""
    import sentencepiece

    Path("tok").mkdir()
    with Path("tok/tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(Path(json.__file__).read_text().splitlines()),
            model_writer=file,
            vocab_size=500,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
        )
    Path("tok/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return sentencepiece.SentencePieceProcessor("tok/tokenizer.model")


def test_a_tokenizer_with_only_sentencepieces_file(pieces):
    assert load_tokenizer("tok").encode(["decode the object"])[0].tolist() == pieces.encode("decode the object")


def test_a_long_text_is_tokenized_in_pieces_to_the_same_tokens(pieces, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 3000)
    Path("a.txt").write_text(text := Path(json.__file__).read_text() * 9 + "x" * 20_000)
    tokenizer = load_tokenizer("tok")
    encode, sizes = type(tokenizer).encode, []
    want = [*tokenizer.encode([text])[0].tolist(), tokenizer.separator]
    monkeypatch.setattr("megattn.data.corpus._BLOCK", 1000)
    monkeypatch.setattr(
        type(tokenizer),
        "encode",
        lambda self, texts, **more: sizes.extend(map(len, texts)) or encode(self, texts, **more),
    )
    store = load("data.path=a.txt", "data.tokenizer=tok").rows.store
    assert store.tokens[0 : store.size].tolist() == want and max(sizes) < 9000
