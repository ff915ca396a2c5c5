"""Decides, for one file, which format it has, or that it is a corpus that cannot be read, or no corpus at all."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from megattn.common.errors import InputError
from megattn.common.files import decoded
from megattn.config.data import DataSet
from megattn.data.files import File, RemoteFile, broken_link, is_compressed, opened, size_of, suffix_of, unpacked_name

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "python"]
_TEXT = (".txt", ".md")
_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_LINES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")
_MAYBE_RECORDS = (".json", ".jl", "")
_ARCHIVES = (".tgz", ".zip", ".tar", ".7z", ".rar")
_UNREAD = (
    *_ARCHIVES,
    *(".orc", ".avro", ".xls", ".xlsx", ".sqlite"),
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
_DERIVED = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")  # what `datasets` leaves beside a set that it maps
_LONGEST_FIRST = 1 << 24  # the characters in a first line by which a file is known to hold JSON lines
_SMALL = 1 << 20  # the most bytes that a JSON file of settings is expected to have


class FirstRecord(NamedTuple):
    keys: list[str]
    is_followed: bool  # whether another object begins on the next line


def is_notice(file: File) -> bool:
    """Says whether the file is one of those that come with a corpus, such as a README or a licence."""
    return bool(_NOTICE.fullmatch(unpacked_name(file).name))


def describes_corpus(file: File) -> bool:
    return is_notice(file) or bool(_METADATA.fullmatch(unpacked_name(file).name))


def may_hold_data(file: File) -> bool:
    """A script such as train.py names no split."""
    return not describes_corpus(file) and suffix_of(file) in (*_TEXT, *_BY_SUFFIX, *_MAYBE_RECORDS)


def check_named(file: File) -> None:
    """Refuses a file that `data.path` names by itself, if its format cannot be read."""
    if isinstance(file, Path) and file.is_symlink() and not file.exists():
        raise broken_link(file)
    _check_not_remote_tokens(file)
    if suffix_of(file) in _UNREAD:
        raise _unsupported(file)


def reason_to_leave_out(file: File, key: str, others: set[str]) -> str | None:
    """Returns why a file in a data folder is no part of the corpus, or None if it is to be read.

    `others` names the files around it. Raises if the file may well hold part of the corpus, but cannot be read.
    """
    suffix = suffix_of(file)
    if suffix not in (*_TEXT, *_LINES) and describes_corpus(file):
        return "its name says that it describes the corpus"
    _check_not_remote_tokens(file)
    if _DERIVED.fullmatch(file.name):
        return "it is a cache of the datasets library"
    if is_compressed(file) or suffix in _ARCHIVES:
        unpacked = PurePath(file.name).stem.removesuffix(".tar")
        beside = str(file).removesuffix(file.name) + unpacked
        if beside in others or (isinstance(file, Path) and Path(beside).is_dir()):
            return f"it is unpacked as {unpacked}"
    elif suffix not in (*_TEXT, *_BY_SUFFIX, *_MAYBE_RECORDS, *_UNREAD):
        return "its suffix is not that of text or of a table"
    if isinstance(file, Path) and not file.is_file():
        if not file.exists():
            raise broken_link(file)
        return "it is no regular file"
    if suffix in _UNREAD:
        raise _unsupported(file)
    if suffix in _TEXT or (suffix in _BY_SUFFIX and suffix != ".json"):
        return None
    if suffix == ".json" and (size_of(file) > _SMALL or is_compressed(file)):
        return None
    if _starts_with_records(file, key) or (suffix == ".json" and not _holds_settings(file, key)):
        return None
    if is_compressed(file):
        raise InputError(
            f"{file} does not say what it holds: give it a suffix such as .txt{PurePath(file.name).suffix}, "
            "name it by itself in data.path, or move it out"
        )
    return "it does not hold JSON lines"


def format_of(file: File, key: str) -> Format:
    """Returns the format of a file that is to be read."""
    if (suffix := suffix_of(file)) in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix in _TEXT and key == DataSet.text_key:  # Someone may really want to train on JSON as text.
        return "json" if (record := first_record(file)) is not None and key in record.keys else "text"
    return "json" if _starts_with_records(file, key) else "text"


def first_record(file: File) -> FirstRecord | None:
    """Describes the JSON object on the file's first line that is not blank, unless something else comes next."""
    with opened(file) as (content, _):
        if b"{" not in content.peek(4096)[:4096]:  # This spares us from reading a binary file as one endless line.
            return None
        with contextlib.suppress(ValueError, RecursionError):
            pieces = decoded(content, file, limit=_LONGEST_FIRST)
            lines = filter(None, (line.removeprefix("\ufeff").strip() for line in pieces))
            value, following = json.loads(next(lines, "")), next(lines, None)
            if isinstance(value, dict) and (following is None or following.startswith("{")):
                return FirstRecord(list(value), following is not None)
    return None


def _starts_with_records(file: File, key: str) -> bool:
    """A lone object without the key is more likely a file of settings than a record."""
    return (record := first_record(file)) is not None and (record.is_followed or key in record.keys)


def _holds_settings(file: File, key: str) -> bool:
    """Says whether a JSON file is blank, or is an object that has the text's key nowhere."""
    with opened(file) as (content, _):
        text = "".join(decoded(content, file)).strip()
    return not text or (text.startswith("{") and json.dumps(key, ensure_ascii=False) not in text)


def _check_not_remote_tokens(file: File) -> None:
    if isinstance(file, RemoteFile) and suffix_of(file) in (".bin", ".idx"):
        raise InputError(
            f"{file} looks like Megatron data, which is memory-mapped: copy it to a disk or mount its bucket, "
            "and name that path"
        )


def _unsupported(file: File) -> InputError:
    fix = "unpack it" if suffix_of(file) in _ARCHIVES else "convert it to parquet or JSON lines"
    return InputError(
        f"{file}: {suffix_of(file)} files are not supported; {fix}, and keep the original out of data.path"
    )
