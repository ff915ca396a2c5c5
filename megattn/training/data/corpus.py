"""Reads the documents to train on, from the user's text and JSONL files or from Python's standard library."""

from __future__ import annotations

import ast
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError
from megattn.training.data import formats
from megattn.training.data.folders import Ledger, broken_link, unreadable, walk
from megattn.training.schema import DataConfig
from megattn.training.textfile import read_lines, read_text

_SURROGATE = re.compile("[\ud800-\udfff]")
_LFS_POINTER = re.compile(r"version https://git-lfs\S+\noid \S+\nsize \d+\n?")


def documents(config: DataConfig, output_dir: Path, ledger: Ledger | None = None) -> Iterator[str]:
    """Yields every document that is not blank, in a fixed order, and notes in `ledger` what became of each file.

    A data folder that contains `output_dir` is rejected, so that a run never trains on its own output.
    """
    ledger, key = ledger or Ledger(), config.text_key
    roots = [Path(name).expanduser() for name in config.paths]
    try:  # Every file is judged before any is read, because tokenizing can take long.
        listed = [_files(root, key, output_dir, ledger) for root in roots]
        records = {path for files, _ in listed for path in files if formats.holds_records(path, key)}
    except OSError as error:
        raise unreadable(error, roots[0]) from None
    if not records:
        refuse_text_key(config)
    if config.path is None:
        yield from _standard_library(ledger)
    for root, (files, others) in zip(roots, listed, strict=True):
        for path in files:
            yield from _read(path, key if path in records else None, ledger)
        _check_more_than_notices(root, files, others, ledger)


def refuse_text_key(config: DataConfig) -> None:
    """Refuses a `data.text_key` that was set for data without any JSON lines."""
    if config.text_key != DataConfig.text_key:
        raise InputError(
            f"data.text_key is {config.text_key!r}, but data.path {config.path} holds no JSON lines to take it from: "
            f"name files with one JSON object on each line, or set data.text_key={DataConfig.text_key}"
        )


def _files(path: Path, key: str, output_dir: Path, ledger: Ledger) -> tuple[list[Path], list[Path]]:
    """Returns the files to read for one entry of `data.path`, and the visible files that are left out."""
    if path.is_file():
        formats.check_named(path)
        return [path], []
    if path.is_symlink() and not path.exists():
        raise broken_link(path)
    if not path.is_dir():
        raise InputError(f"data.path {path} is no file or folder (relative paths start at {Path.cwd()})")
    if output_dir.resolve().is_relative_to(path.resolve()):
        raise InputError(f"output_dir {output_dir} is inside data.path {path}, and would be read as data: move it")
    reasons = {file: formats.reason_to_leave_out(file, key) for file in walk(path, ledger, output_dir)}
    others = {file: reason for file, reason in reasons.items() if reason is not None}
    ledger.left_out |= others
    if not reasons:
        raise InputError(f"data.path {path} holds no file that is not hidden: name the folder or files of your corpus")
    if len(others) == len(reasons):
        raise _no_corpus(path, "no text or JSON lines", list(others), ledger)
    return [file for file in reasons if file not in others], list(others)


def _check_more_than_notices(root: Path, files: list[Path], others: list[Path], ledger: Ledger) -> None:
    """Refuses to train on a folder's README alone, when the corpus must be among the files that were left out."""
    unread = [path for path in (*files, *others) if path in ledger.left_out and not formats.is_notice(path)]
    read = [path for path in files if path not in ledger.left_out]
    if unread and read and all(map(formats.is_notice, read)):
        raise _no_corpus(root, f"no text but {read[0].name}", unread, ledger)


def _no_corpus(root: Path, found: str, unread: list[Path], ledger: Ledger) -> InputError:
    largest = max(unread, key=lambda path: path.lstat().st_size)
    more = f", and so are {len(unread) - 1} more" * (len(unread) > 1)
    return InputError(
        f"data.path {root} holds {found}. {largest} is left out because {ledger.left_out[largest]}{more}: "
        "name text files one by one in data.path, or give them the suffix .txt, and give each Megatron .bin its .idx"
    )


def _read(path: Path, key: str | None, ledger: Ledger) -> Iterator[str]:
    """Yields the documents of a file of JSON lines, or of a plain text file if `key` is None."""
    count = 0
    try:
        for text in filter(str.strip, [_plain_text(path)] if key is None else _jsonl(path, key)):
            count += 1
            yield text
    except OSError as error:
        raise unreadable(error, path) from None
    if not count:
        ledger.left_out[path] = "it holds no text"
    elif key is not None:
        ledger.read.append((path, f"{count:,} documents from the key {key!r}"))
    elif record := formats.first_record(path):
        ledger.read.append((path, f"one document of raw JSON; for records, set data.text_key to one of {record.keys}"))
    else:
        ledger.read.append((path, "one document of plain text"))


def _plain_text(path: Path) -> str:
    if _LFS_POINTER.fullmatch(text := read_text(path)):
        raise InputError(f"{path} is a Git LFS pointer, and not the text itself: run `git lfs pull`")
    return text


def _jsonl(path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                yield _text_of(line.removeprefix("\ufeff"), key)  # files joined by `cat` keep their BOMs
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: {error}") from None


def _text_of(line: str, key: str) -> str:
    try:
        pairs = json.loads(line, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.pos + 1}); each line must be one JSON object") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f'each line must be one JSON object, such as {{"{key}": "..."}}')
    values = [value for name, value in pairs if name == key]
    if not values:
        raise ValueError(f"no key {key!r}; set data.text_key to one of {[name for name, _ in pairs]}")
    if len(values) > 1:
        raise ValueError(f"the key {key!r} stands {len(values)} times; keep one")
    if not isinstance(text := values[0], str):
        raise ValueError(f"{key!r} must hold a string, got {json.dumps(text)[:40]}")
    if half := _SURROGATE.search(text):
        raise ValueError(f"{key!r} holds {half[0]!a}, half of a surrogate pair; remove it")
    return text


def _standard_library(ledger: Ledger) -> Iterator[str]:
    """Yields the source of each top-level function and class in the standard library's single-file modules."""
    folder = Path(sysconfig.get_path("stdlib"))
    ledger.read.append((folder / "*.py", "the functions and classes of Python's standard library"))
    for path in sorted(folder.glob("*.py")):
        lines = list(read_lines(path))
        for node in ast.parse("".join(lines)).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                yield "".join(lines[first - 1 : node.end_lineno])
