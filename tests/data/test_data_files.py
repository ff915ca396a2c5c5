"""Every file under `data.path` is read, is named as left out, or stops the run by name."""

import errno
import gzip
import json
import os
import re
from pathlib import Path

import pytest
from runs import write_megatron, write_records

from megattn.common.errors import InputError
from megattn.data.load import load_data
from megattn.training.run_config import load_config

RECORDS = '{"text": "one"}\n{"text": "two"}\n'
BODIES = RECORDS.replace("text", "body")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(files):
    """Fills the folder `data`. A Path becomes a link, and a list becomes Megatron data."""
    for name, content in files.items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif isinstance(content, list):
            write_megatron(path, [[[*text.encode(), 256]] for text in content])
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def load(*overrides):
    """Returns the sorted documents that a run would train on, and the names that it leaves out."""
    data = load_data(load_config("tiny", ["data.path=data", "data.validation_fraction=0", *overrides]))
    store = data.rows.store
    spans = zip(store.starts, store.starts + store.lengths - 1, strict=True)
    texts = sorted(bytes(store.tokens[start:stop].tolist()).decode() for start, stop in spans)
    return texts, sorted(str(path.relative_to("data")) for path in data.ledger.left_out)


@pytest.mark.parametrize("beside", ["README.md", "a.txt"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.parquet", b"PAR1\0"),
        ("deep/er/TRAIN.PARQUET", b"PAR1\0"),
        ("train.jsonl.gz", gzip.compress(RECORDS.encode(), mtime=0)[:-9]),
        ("train.jsonl.zst", b"\x28\xb5\x2f\xfd"),
        ("train.csv", 'text\n"one\n'),
        ("train.tsv", "body\none\n"),
        ("data-00000.arrow", b"\xff\xff"),
        ("book.pdf", b"%PDF"),
        ("train.json", json.dumps([{"text": "one"}], indent=1)[:-1]),
        ("train.json", json.dumps({"train": [{"text": "one"}], "test": [{"text": "two"}]})),
        ("train.json", BODIES),
        ("part-00000", BODIES),
        ("train.jsonl", Path("gone.jsonl")),
        ("train.txt", Path("train.txt")),
        ("more", Path("/unmounted/disk")),
        ("train.txt", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"),
        ("train.txt", b"\x1f\x8b\x08\0"),
        ("train.idx", b"MMIDIDX"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_corpus_file_that_cannot_be_read_stops_the_run(beside, name, content):
    make({beside: "some words", name: content})
    with pytest.raises(InputError, match=re.escape(f"data/{name}".replace(".idx", ".bin"))):
        load()


@pytest.mark.parametrize("name", ["a.xlsx", "a.ORC", "a.tar.bz2", "a.zip"])
def test_a_table_or_archive_is_not_taken_for_text_when_it_is_named(name):
    make({name: "text\none\n"})
    with pytest.raises(InputError, match=f"data/{name}: .* not supported"):
        load(f"data.path=data/{name}")


@pytest.mark.parametrize(("name", "content"), [("wiki.tokens", "words"), ("corpus", "words"), ("train.bin", b"\1\0")])
def test_a_readme_never_stands_in_for_the_corpus(name, content):
    make({"README.md": "about", "LICENSE.txt": "terms", name: content})
    with pytest.raises(InputError, match=f"no text and no table. data/{name} is left out"):
        load()


def test_whatever_else_lies_beside_a_corpus_is_named_and_stops_nothing():
    others = {
        ".gitattributes": "*.txt text",
        ".#a.txt": Path("an editor's lock"),
        "LICENSE": "terms",
        "README.pdf": b"%PDF",
        "a.txt.gz": gzip.compress(b"first"),
        "b.jsonl.bak": RECORDS,
        "blank.txt": " \n",
        "cover.png": b"\x89PNG\0",
        "dataset_info.json": json.dumps({"features": {"text": "string"}}),
        "empty.jsonl": "",
        "metadata.csv": "file,year\n",
        "old.png": Path("gone.png"),
        "prepare.py": "import os",
        "settings.json": json.dumps({"language": "en"}),
        "sub.tar.gz": b"\x1f\x8b",
        "tool": b"\x7fELF{\0\xff",
        "train.bin": b"\1\0",
    }
    make({"a.txt": "first", "README.md": "about", "sub/deep/B.TXT": "second", ".git/x.txt": "no", **others})
    os.mkfifo("data/pipe.txt")
    assert load() == (["first", "second"], sorted([*others, ".git", "README.md", "pipe.txt"]))


def test_linked_folders_are_read_once_and_loops_are_named():
    write_records(Path("elsewhere/b.jsonl"), ["linked"])
    write_records(Path("out/metrics.jsonl"), ["own output"])
    Path("elsewhere/back").symlink_to("../data")
    links = {"far": Path("../elsewhere"), "alias": Path("real"), "up": Path(".."), "real/self": Path(".")}
    make({"real/a.txt": "own", "results": Path("../out"), **links})
    assert load("output_dir=out") == (["linked", "own"], ["alias", "far/back", "real/self", "results", "up"])


@pytest.mark.parametrize(("method", "name"), [("iterdir", "locked"), ("open", "b.txt")])
def test_what_may_not_be_read_stops_the_run(monkeypatch, method, name):
    """The refusal is a mock, because the tests may run as root."""
    make({"a.txt": "first", "locked/b.txt": "second"})
    original = getattr(Path, method)

    def refusing(path, *args, **kwargs):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, refusing)
    with pytest.raises(InputError, match=rf"{name} could not be read \(Permission denied\): make it readable"):
        load()


@pytest.mark.parametrize("key", ["text", "body"])
@pytest.mark.parametrize("name", ["a.jsonlines", "a.NDJSON", "a.json", "a.jl", "a.txt", "part-00000"])
def test_json_lines_are_records_under_any_name(name, key):
    make({name: RECORDS.replace("text", key).encode("utf-16")})
    for path in ("data", f"data/{name}"):
        assert load(f"data.text_key={key}", f"data.path={path}") == (["one", "two"], [])


@pytest.mark.parametrize(
    ("name", "content", "key", "message"),
    [
        ("a.data", BODIES, "text", r"line 1: no key 'text'; set data.text_key to one of \['body'\]"),
        ("a.txt", RECORDS, "body", "line 1: no key 'body'"),
        ("a.txt", RECORDS[:-4], "text", "line 2: Unterminated"),
        ("a.txt", "plain words", "body", "data.text_key is 'body', but .* holds no JSON lines"),
        ("a", ["tokens"], "body", "data.text_key is 'body', but .* holds no JSON lines"),
    ],
)
def test_the_text_key_is_never_ignored(name, content, key, message):
    make({name: content})
    with pytest.raises(InputError, match=message):
        load(f"data.path=data/{name}", f"data.text_key={key}")


def test_text_that_merely_begins_with_json_is_text():
    make({"a.md": '{"text": "an example"}\nThat was an example.', "b.txt": "{ braces }"})
    assert load()[0] == ["{ braces }", '{"text": "an example"}\nThat was an example.']


def test_the_sources_beside_megatron_data_are_named():
    others = {"README.md": "about", "a.jsonl": RECORDS, "a.parquet": b"PAR1", "run/step-00000002/shard-00000.bin": b"1"}
    make({"a": ["one"], ".old/b": ["hidden"], "../far/c": ["two"], "more": Path("../far"), **others})
    assert load() == (["one", "two"], sorted([*others, ".old"]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("b.bin", b"\1\0", "b.bin has no b.idx"), ("b.idx", b"", "b.bin is missing"), ("more", Path("gone"), "links to")],
)
def test_a_lost_part_of_megatron_data_stops_the_run(name, content, message):
    make({"a": ["one"], name: content})
    with pytest.raises(InputError, match=message):
        load()


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ([], ["blockwise, which auto takes because the device is no TPU or GPU"]),
        (["model.layer_pattern=[{backend: reference}, {backend: blockwise}]"], ["reference", "blockwise"]),
    ],
)
def test_a_run_starts_by_naming_its_back_end_files_documents_and_tokens(run, capsys, settings, lines):
    pictures = {f"{n}.png": b"" for n in range(30)}
    make({"a.jsonl": RECORDS, "b.txt": BODIES, os.fsdecode(b"c\xe9\x1b.txt"): "three", **pictures})
    assert run("data.path=data", "data.validation_fraction=0", "train.steps=1", *settings) == 0
    assert capsys.readouterr().out.splitlines()[1:-2] == [
        *(f"Attention back end: {line}" for line in lines),
        "Read data/a.jsonl: 2 documents from the key 'text'",
        "Read data/b.txt: one document of raw JSON; for records, set data.text_key to one of ['body']",
        "Read data/c??.txt: one document of plain text",
        *(f"Left out data/{name}: its suffix is not that of text or of a table" for name in sorted(pictures)),
        f"{len('onetwothree' + BODIES) + 4} tokens to train on, and 0 held out, in 4 and 0 documents",
    ]
