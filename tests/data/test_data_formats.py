"""The same corpus gives the same documents in every format and from every place, and a bad file is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import uuid
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from chats import load, stored_texts
from pyarrow import ipc, parquet
from runs import VARIED, losses, write_megatron

from megattn.common.errors import InputError
from megattn.data import cache

TEXTS = [
    'She said "hi", twice;\nthen left',
    " déjà vu\t你好 🙂 ",
    "NA",
    "007",
    "a\r\nb",
    "\\n is no break",
    "x" * 200_000,
]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}
FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(texts, kind):
    records, sink = [{"id": number, "text": text} for number, text in enumerate(texts)], io.BytesIO()
    if kind in ("jsonl", "json"):
        return (json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records))).encode()
    if kind in ("csv", "tsv"):
        writer = csv.writer(text := io.StringIO(), delimiter="," if kind == "csv" else "\t")
        writer.writerows([("id", "text"), *enumerate(texts)])
        return text.getvalue().encode()
    table = pa.Table.from_pylist(records)
    if kind == "parquet":
        parquet.write_table(table, sink, row_group_size=3)
    else:
        with (ipc.new_stream if kind == "arrow" else ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, 3)
    return sink.getvalue()


def read(path, *overrides):
    return stored_texts(load(f"data.path='{path}'", *overrides).rows)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_and_compression_gives_the_same_documents(kind):
    Path("data").mkdir()
    for number, (suffix, pack) in enumerate(PACKERS.items()):
        Path(f"data/{number}.{kind}{suffix}").write_bytes(pack(saved([*TEXTS, " "], kind)))
    assert read("data") == TEXTS * len(PACKERS)


def test_a_run_on_parquet_has_the_losses_of_the_run_on_json_lines(run, tmp_path):
    texts = [json.loads(line)["text"] for line in Path("varied.jsonl").read_text().splitlines()]
    Path("a.parquet").write_bytes(saved(texts[:70], "parquet"))
    Path("b.csv.gz").write_bytes(gzip.compress(saved(texts[70:], "csv")))
    assert run(VARIED, "output_dir=lines") == run("data.path=[a.parquet,b.csv.gz]") == 0
    assert losses(tmp_path / "out") == losses(tmp_path / "lines")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id;text\r\n1;one, two\r\n;\r\n2;"thrée"\r\n'.encode("utf-8-sig")),
        ("a.csv", "id\ttext\n1\tone, two\n2\tthrée".encode("utf-16")),
        ("a.csv", 'sep=,\nMy export\n\nid, text ,\n1,"one, two",\nid, text ,\n2,thrée,\n'.encode()),
        ("a.csv", 'ID, TEXT\n1, "one, two"\n2, thrée\n'.encode()),
        ("a.CSV", 'text\r"one, two"\rthrée\r'.encode()),
        ("a.json", '\r\n [{"text": "one, two", "n": 1e400},\r\n {"text": "thrée"}]'.encode("utf-16")),
        ("a.parquet.gzip", saved(["one, two", None, "thrée"], "parquet")),
        ("a.jsonl.gz", gzip.compress(saved(["one, two"], "jsonl") + b"\n") + gzip.compress(saved(["thrée"], "jsonl"))),
        ("a[1].jsonl", saved(["one, two", "thrée"], "jsonl")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert read(name) == ["one, two", "thrée"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'id,text\n1,"one\ntwo"\n2,"cut off\n3,three\n', "a.csv, line 4: unexpected end of data"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2: the row has 3 cells, but the header has 2"),
        ("a.csv", b"text,id\none,1\ntw", "line 3: the row has 1 cells"),
        ("a.csv", b"kind,body\ntext,one\ntext,two\n", r"line 1: no column 'text'; .* \['kind', 'body'\]"),
        ("a.json", b'[{"text": "a", "score": NaN}]', "item 1: .*JSON has no NaN"),
        ("a.csv", b"text,text\n1,2\n", "'text' stands 2 times"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2: not utf-8 text"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "a.json, at item 2: .*premature EOF"),
        ("a.json", b'[{"text": "a"}, {"text": 2.5}]', "item 2: 'text' must hold a string, got 2.5"),
        ("a.json", b'[{"text": "a", "text": "b"}]', "stands 2 times"),
        ("a.jsonl", b'{"messages": []}', "or set data.messages_key=messages to train on conversations"),
        ("a.parquet", saved(TEXTS, "parquet")[:-20], "a.parquet could not be read"),
        ("a.parquet", saved([1], "parquet"), "row 1: 'text' must hold a string, got 1"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ("a.arrow", saved(TEXTS, "arrow")[:-200], "a.arrow could not be read"),
        *((f"a.jsonl{x}", pack(saved(TEXTS, "jsonl"))[:-8], "could not be read") for x, pack in PACKERS.items() if x),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(name)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_wrong_column_in_any_set_shows_before_anything_is_tokenized(kind, monkeypatch):
    monkeypatch.setattr(cache, "encode_all", lambda *_: pytest.fail("tokenizing began"))
    Path("a.txt").write_text(f"words before {kind}")
    Path(f"b.{kind}").write_bytes(saved(["one"], kind))
    message = rf"b.{kind}.*no \w+ 'body'; set data.validation.b.text_key to one of \['id', 'text'\]"
    with pytest.raises(InputError, match=message):
        load("data.path=a.txt", f"data.validation.b={{path: b.{kind}, text_key: body}}")


@pytest.fixture(params=["local", "bucket"])
def root(request, tmp_path):
    url = str(tmp_path / "data") if request.param == "local" else f"memory:///{uuid.uuid4().hex}"
    files = {f"en/train-0000{n}-of-00003.parquet": saved([f"shard {n}"], "parquet") for n in range(3)}
    files |= {"en/test.csv.gz": gzip.compress(saved(["test"], "csv")), "en/.old/a.txt": b"old", "en/a.py": b"code"}
    for name, content in files.items():
        with fsspec.open(f"{url}/{name}", "wb") as file:
            file.write(content)
    return url


def test_files_folders_and_globs(root):
    shards = ["shard 0", "shard 1", "shard 2"]
    assert read(root) == read(f"{root}/en/*") == shards
    assert read(f"{root}/**/train-*.parquet") == shards
    assert read(f"{root}/en/train-0000[02]-*.parquet") == shards[::2]
    assert read(f"{root}/en/train-00001-of-00003.parquet") == ["shard 1"]
    assert read(f"{root}/en/*.py") == ["code"]
    for name, message in {"*.arrow": "matches no file", "gone.csv": "is no file or folder"}.items():
        with pytest.raises(InputError, match=message):
            read(f"{root}/{name}")


@pytest.mark.parametrize("number", [0, 2])
def test_a_missing_shard_is_named(root, number):
    fs, path = fsspec.url_to_fs(root)
    fs.rm_file(f"{path}/en/train-0000{number}-of-00003.parquet")
    for entry in (root, f"{root}/en/*.parquet"):
        with pytest.raises(InputError, match=f"the shard .*en/train-0000{number}-of-00003.parquet of .* is missing"):
            read(entry)


def test_megatron_data_by_glob_and_not_from_a_bucket():
    for number in (1, 2, 3):
        write_megatron(Path(f"part-{number}-of-4"), [[[*f"part {number}".encode(), 256]]])
    assert read("part-[12]-*.bin") == read("part-[12]-*") == ["part 1", "part 2"]
    with pytest.raises(InputError, match=r"the shard part-\d-of-4.bin .* is missing"):
        read("part-*.bin")
    fsspec.filesystem("memory").pipe_file("/tokens/a.bin", b"\1\0")
    with pytest.raises(InputError, match="copy it to a disk or mount its bucket"):
        read("memory:///tokens/a.bin")
