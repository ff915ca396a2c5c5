"""Decides, for one file, whether it is plain text, JSON lines, a corpus that cannot be read, or no corpus at all."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from megattn.common.errors import InputError
from megattn.training.data.folders import broken_link
from megattn.training.schema import DataConfig
from megattn.training.textfile import read_lines

_TEXT = (".txt", ".md")
_RECORDS = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")
_MAYBE_RECORDS = (".json", ".jl", "")
_PACKED = (".gz", ".tgz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".tar", ".7z", ".rar")
_UNREAD = (
    *_PACKED,
    *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".csv", ".tsv", ".xls", ".xlsx", ".sqlite"),
    *(".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".tfrecord", ".tfrecords", ".mds", ".warc", ".wet"),
    *(".pdf", ".doc", ".docx", ".odt", ".epub"),
)
_NOTICE = re.compile(
    r"((readme|licen[cs]e)([-_.][a-z]{2,6})?|copying|notice|changelog|citation|datasheet)(\.\w+)?", re.I
)
_METADATA = re.compile(
    r"(dataset[-_])?(meta(data)?|infos?|dict|manifest|index|state|stats|labels|config|schema|checksums|vocab|paper"
    r"|tokenizer(_config)?)\.\w+",
    re.I,
)
_SMALL = 1 << 20  # the most bytes that a JSON file of settings is expected to have


class FirstRecord(NamedTuple):
    keys: list[str]
    is_followed: bool  # whether another object begins on the next line


def is_notice(path: Path) -> bool:
    """Says whether the file is one of those that come with a corpus, such as a README or a licence."""
    return bool(_NOTICE.fullmatch(path.name))


def describes_corpus(path: Path) -> bool:
    return is_notice(path) or bool(_METADATA.fullmatch(path.name))


def check_named(path: Path) -> None:
    """Refuses a file that `data.path` names by itself, if its format cannot be read."""
    if path.suffix.lower() in _UNREAD:
        raise _unsupported(path)


def reason_to_leave_out(path: Path, key: str) -> str | None:
    """Returns why a file in a data folder is no part of the corpus, or None if it is to be read.

    Raises if the file may well hold part of the corpus, but cannot be read.
    """
    suffix = path.suffix.lower()
    if suffix not in (*_TEXT, *_RECORDS) and describes_corpus(path):
        return "its name says that it describes the corpus"
    if suffix not in (*_TEXT, *_RECORDS, *_MAYBE_RECORDS, *_UNREAD):
        return "its suffix is not that of text or JSON lines"
    if not path.exists():
        raise broken_link(path)
    if not path.is_file():
        return "it is no regular file"
    if suffix in _UNREAD:
        unpacked = path.with_name(path.stem.removesuffix(".tar"))
        if suffix in _PACKED and unpacked.exists():
            return f"it is unpacked as {unpacked.name}"
        raise _unsupported(path)
    if suffix not in _MAYBE_RECORDS or _starts_with_records(path, key):
        return None
    if suffix == ".json" and (path.stat().st_size > _SMALL or not _holds_settings(path, key)):
        raise InputError(
            f'{path} is not JSON lines: rewrite it with one object such as {{"{key}": "..."}} on each line, '
            "or move it out of data.path"
        )
    return "it does not hold JSON lines"


def holds_records(path: Path, key: str) -> bool:
    """Says whether a file that is to be read holds one JSON object on each line. Otherwise it is plain text."""
    suffix = path.suffix.lower()
    if suffix in (*_RECORDS, ".json"):
        return True
    if suffix in _TEXT and key == DataConfig.text_key:  # Someone may really want to train on JSON as text.
        return (record := first_record(path)) is not None and key in record.keys
    return _starts_with_records(path, key)


def first_record(path: Path) -> FirstRecord | None:
    """Describes the JSON object on the file's first line that is not blank, unless something else comes next."""
    with path.open("rb") as file:
        if b"{" not in file.read(4096):  # This spares us from reading a binary file as one endless line.
            return None
    with contextlib.suppress(ValueError, RecursionError):
        lines = filter(None, (line.removeprefix("\ufeff").strip() for line in read_lines(path)))
        value, following = json.loads(next(lines, "")), next(lines, None)
        if isinstance(value, dict) and (following is None or following.startswith("{")):
            return FirstRecord(list(value), following is not None)
    return None


def _starts_with_records(path: Path, key: str) -> bool:
    """A lone object without the key is more likely a file of settings than a record."""
    return (record := first_record(path)) is not None and (record.is_followed or key in record.keys)


def _holds_settings(path: Path, key: str) -> bool:
    """Says whether a JSON file is blank, or is an object that has the text's key nowhere."""
    text = "".join(read_lines(path)).strip()
    return not text or (text.startswith("{") and json.dumps(key, ensure_ascii=False) not in text)


def _unsupported(path: Path) -> InputError:
    fix = "unpack it" if path.suffix.lower() in _PACKED else "convert it to JSON lines"
    return InputError(f"{path}: {path.suffix} files are not supported; {fix}, and keep the original out of data.path")
