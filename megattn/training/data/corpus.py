"""Reads the documents to train on, from the user's text and JSONL files or from Python's standard library."""

from __future__ import annotations

import ast
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError
from megattn.training.schema import DataConfig
from megattn.training.textfile import read_lines, read_text

_JSONL = (".jsonl", ".ndjson")
_IN_FOLDERS = (".txt", ".md", *_JSONL)
_UNREAD = (".npy", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".pdf")
_SURROGATE = re.compile("[\ud800-\udfff]")


def documents(config: DataConfig, output_dir: Path) -> Iterator[str]:
    """Yields every document that is not blank, in a fixed order.

    A data folder that contains `output_dir` is rejected, so that a run never trains on its own output.
    """
    if config.path is None:
        yield from _standard_library()
    for path in [file for name in config.paths for file in _files(Path(name).expanduser(), output_dir)]:
        is_jsonl = path.suffix.lower() in (*_JSONL, ".json")
        texts = _jsonl(path, config.text_key) if is_jsonl else [read_text(path)]
        yield from (text for text in texts if text.strip())


def _files(path: Path, output_dir: Path) -> list[Path]:
    if path.is_file():
        if path.suffix.lower() in _UNREAD:
            raise InputError(f"data.path {path}: {path.suffix} files are not supported; give text, JSONL or .bin")
        return [path]
    if not path.is_dir():
        raise InputError(f"data.path {path} is no file or folder (relative paths start at {Path.cwd()})")
    if output_dir.resolve().is_relative_to(path.resolve()):
        raise InputError(f"output_dir {output_dir} is inside data.path {path}, and would be read as data: move it")
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in _IN_FOLDERS
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(f"data.path {path} holds no {', '.join(_IN_FOLDERS)} file; name other files one by one")
    return files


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


def _standard_library() -> Iterator[str]:
    """Yields the source of each top-level function and class in the standard library's single-file modules."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = list(read_lines(path))
        for node in ast.parse("".join(lines)).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                yield "".join(lines[first - 1 : node.end_lineno])
