"""A corpus is tokenized once, and the cache never gives tokens that the files would not."""

import gc
import multiprocessing
import os
import shutil
import signal
import uuid
from pathlib import Path

import fsspec
import pytest
from chats import learnt, load, save_tokenizer, stored_texts, write_lines
from runs import in_a_process, on_call, write_records

from megattn.common.errors import InputError
from megattn.data import cache, encoding
from megattn.data.store import open_tokens

FILES = [[f"file {file}, line {line}" for line in range(3)] for file in range(4)]
TEXTS = [text for texts in FILES for text in texts]


@pytest.fixture(autouse=True)
def made(tmp_path, monkeypatch):
    """Four files, each with its own entry. Returns a list that gets an item whenever an entry is tokenized."""
    monkeypatch.chdir(tmp_path)
    for number, texts in enumerate(FILES):
        write_records(Path(f"data/{number}.jsonl"), texts)
    calls, original = [], cache.encode_all
    monkeypatch.setattr(cache, "_ENTRY_BYTES", 1)
    monkeypatch.setattr(cache, "encode_all", lambda *args: calls.append(None) or original(*args))
    return calls


def read(*overrides):
    return stored_texts(load("data.path=data", "data.cache_dir=cache", *overrides).rows)


def test_later_runs_and_copies_of_the_data_reuse_the_tokens(made, monkeypatch, capsys):
    assert read() == TEXTS and len(made) == 4 and "Tokenizing: 100%" in capsys.readouterr().err
    shutil.copytree("data", "copy")
    assert read("data.path=copy", "data.seq_length=7", "seed=5") == TEXTS and len(made) == 4
    monkeypatch.setattr(Path, "open", refuse_data)
    assert read() == TEXTS and not capsys.readouterr().err


def refuse_data(path, *args, original=Path.open, **kwargs):
    assert path.suffix != ".jsonl", "a cached file was opened"
    return original(path, *args, **kwargs)


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(made):
    read()
    path, before = Path("data/1.jsonl"), Path("data/1.jsonl").stat()
    path.write_text(path.read_text().replace("line", "LINE"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read()[3] == "file 1, LINE 0" and len(made) == 5


def test_the_column_the_tokenizer_and_its_template_are_part_of_the_name(made):
    write_lines("a.jsonl", [{"text": "one", "body": "two"}])
    assert (read("data.path=a.jsonl"), read("data.path=a.jsonl", "data.text_key=body")) == (["one"], ["two"])
    pairs = ["data.path=a.jsonl", "data.cache_dir=cache", "data.prompt_key=text", "data.completion_key=body"]
    save_tokenizer("tokenizer")
    shutil.copytree("tokenizer", "moved")
    assert (
        learnt(load(*pairs, "data.tokenizer=tokenizer")) == learnt(load(*pairs, "data.tokenizer=moved")) == ["two<end>"]
    )
    assert len(made) == 3
    save_tokenizer("tokenizer", template=None)
    assert learnt(load(*pairs, "data.tokenizer=tokenizer")) == ["two</s>"]


def be_killed_in_the_third_file():
    cache._ENTRY_BYTES = encoding._CHARACTERS_AT_ONCE = 1
    on_call(encoding, "_encode", 8, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    read()


def test_a_killed_run_keeps_its_finished_files_and_leaves_nothing_wrong(made):
    assert in_a_process(be_killed_in_the_third_file) == -signal.SIGKILL
    assert len(list(Path("cache").glob("*.partial"))) == 1
    assert read() == TEXTS and len(made) == 2 and not list(Path("cache").glob("*.partial"))


def tokenize_in_step(barrier):
    """Each entry waits until the other process is also inside one, so the two must take different entries."""
    cache._ENTRY_BYTES, original = 1, cache.encode_all
    calls = []

    def encode_all(*args):
        calls.append(barrier.wait(60))
        return original(*args)

    cache.encode_all = encode_all
    assert read("data.path=[data/0.jsonl,data/1.jsonl]") == TEXTS[:6] and len(calls) == 1


def test_two_processes_share_the_work():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megattn.training.loop", "torch._dynamo"])
    barrier = context.Barrier(2)
    processes = [context.Process(target=tokenize_in_step, args=(barrier,)) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]


def test_a_damaged_entry_is_made_again(made):
    read()
    damages = [lambda x: x[:-5], lambda x: b"", lambda x: x[2:], lambda x: x.replace(b"\x0f\0\0\0", b"\x0e\0\0\0", 1)]
    for path, damage in zip(Path("cache").glob("*.tokens"), damages, strict=True):
        path.write_bytes(damage(path.read_bytes()))
    assert read() == TEXTS and len(made) == 8


def test_a_file_that_grows_while_it_is_read_is_not_cached(monkeypatch):
    on_call(cache, "write_tokens", 1, lambda *_: write_records(Path("data/0.jsonl"), ["more"]), monkeypatch.setattr)
    with pytest.raises(InputError, match=r"0\.jsonl changed while it was read"):
        read()
    assert not list(Path("cache").glob("*.tokens"))


def test_hosts_share_a_cache_in_a_bucket(made, monkeypatch):
    url, fs = f"memory:///{uuid.uuid4().hex}", fsspec.filesystem("memory")
    for host, tokenized in (("first", 4), ("second", 4), ("third", 5)):
        monkeypatch.setenv("MEGATTN_CACHE", host)
        if host == "third":
            fs.pipe_file(name := fs.find(url)[0], b"X" + fs.cat_file(name)[1:])
        assert read(f"data.cache_dir={url}") == TEXTS and len(made) == tokenized


def test_version_1_of_an_entry_opens():
    footer = b'{"version": 1, "dtype": "<u2", "documents": 1, "conversations": 0, "tokens_crc32": 3587801068, '
    footer += b'"index_crc32": 654825492, "contents": ["one document of plain text"]}'
    Path("entry").write_bytes(b"a\0\0\1" + (2).to_bytes(8, "little") + footer + len(footer).to_bytes(4, "little"))
    assert open_tokens(Path("entry")).sizes.tolist() == [2]


def test_one_changed_token_in_an_entry_is_noticed(made):
    read()
    entry = min(Path("cache").glob("*.tokens"))
    entry.write_bytes(b"F" + entry.read_bytes()[1:])
    assert read() == TEXTS and len(made) == 5


def test_the_cache_is_private_and_keeps_no_copy_of_what_was_edited_away():
    for word in ("one", "two", "three"):
        write_records(Path("data/0.jsonl"), [word])
        assert read()[0] == word
        gc.collect()
    entries = list(Path("cache").glob("*.tokens"))
    assert len(entries) == 4 and not any(path.stat().st_mode & 0o077 for path in (Path("cache"), *entries))


def test_past_its_size_the_cache_drops_only_what_no_run_uses():
    def open_one(number):
        return load(f"data.path=data/{number}.jsonl", "data.cache_dir=cache", "data.cache_size_gb=1e-9")

    in_use = open_one(0)
    for number in (1, 2, 3):
        gc.collect()
        open_one(number)
    assert len(list(Path("cache").glob("*.tokens"))) == 2 and stored_texts(in_use.rows) == FILES[0]
