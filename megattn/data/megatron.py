"""Reads Megatron's indexed datasets: tokens in PREFIX.bin, which is memory-mapped, and their spans in PREFIX.idx."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megattn.common.errors import InputError
from megattn.data.files import (
    Ledger,
    broken_link,
    check_shards,
    checksum_of,
    is_glob,
    is_remote,
    list_entry,
    local_path,
)
from megattn.data.formats import describes_corpus
from megattn.data.store import JoinedTokens, TokenStore

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, number of sequences, number of documents + 1
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SUFFIXES = (".bin", ".idx")
_CHECKPOINT_SHARD = re.compile(r"step-[^/]+/shard-\d+\.bin$")


class _File(NamedTuple):
    path: Path
    dtype: np.dtype
    bounds: np.ndarray  # document i is the tokens from bounds[i] to bounds[i + 1]


def find_prefixes(names: Sequence[str]) -> list[Path]:
    """Returns the prefixes of the Megatron datasets in `data.path`, or an empty list if it names only text.

    A dataset may be named by its prefix, by its .bin or .idx file, by a glob, or by a folder that contains it.
    """
    found = {name: _prefixes(name) for name in names}
    prefixes = list(dict.fromkeys(itertools.chain(*found.values())))
    if prefixes and (others := [name for name, part in found.items() if not part]):
        raise InputError(f"data.path names Megatron data, but {others[0]} is none: give .bin and .idx, or text, alone")
    return prefixes


def note_other_files(names: Sequence[str], ledger: Ledger, resuming: bool = False) -> None:
    """Notes the files that lie beside Megatron data. They are usually its sources, so they are left out.

    Raises for one that looks like a lost part of the data.
    """
    for entry in (name for name in names if is_glob(name) or local_path(name).is_dir()):
        files = _local_files(entry, ledger)
        if not resuming:  # Earlier releases did not ask, and their runs must be able to resume.
            check_shards(entry, [path for path in files if path.suffix.lower() in _SUFFIXES])
        for path in files:
            suffix, is_part = path.suffix.lower(), not describes_corpus(path)
            if suffix in ("", *_SUFFIXES) and is_part and not path.exists():
                raise broken_link(path)
            if suffix == ".idx" or (suffix == ".bin" and _with(path.with_suffix(""), ".idx")):
                continue
            if suffix == ".bin" and is_part and not _CHECKPOINT_SHARD.search(path.as_posix()):
                raise InputError(f"{path} has no {path.stem}.idx beside it: add that, or move it out of data.path")
            ledger.left_out[path] = "its folder holds Megatron data, and only that is read"


def open_store(prefixes: Sequence[Path], separator: int, vocab_size: int, ledger: Ledger | None = None) -> TokenStore:
    tokens = _Tokens([_open(prefix) for prefix in prefixes], vocab_size)
    if ledger is not None:
        for file in tokens.files:
            count = np.count_nonzero(np.diff(file.bounds))
            ledger.read.append((file.path, f"{count:,} tokenized documents, which {file.path.stem}.idx lists"))
    starts = np.concatenate([file.bounds[:-1] + first for file, first in zip(tokens.files, tokens.firsts, strict=True)])
    checksum = checksum_of([file.path for file in tokens.files])
    lengths = np.concatenate([np.diff(file.bounds) for file in tokens.files])
    return TokenStore(tokens, starts[lengths > 0], lengths[lengths > 0], separator, checksum=checksum)


class _Tokens(JoinedTokens):
    """Tokens are checked against the vocabulary as they are read, because no host ever reads all of them."""

    def __init__(self, files: list[_File], vocab_size: int) -> None:
        super().__init__([(file.path, file.dtype, int(file.bounds[-1])) for file in files])
        self.files, self._vocab_size = files, vocab_size

    def __getitem__(self, span: slice) -> np.ndarray:
        tokens = super().__getitem__(span)
        if len(bad := np.flatnonzero((tokens < 0) | (tokens >= self._vocab_size))):
            number, start = self.locate(span.start)
            raise InputError(
                f"{self.files[number].path}: token {start + bad[0]} is {tokens[bad[0]]}, outside the vocabulary of "
                f"{self._vocab_size}: set data.tokenizer or model.vocab_size to what the file was made with"
            )
        return tokens


def _prefixes(entry: str) -> list[Path]:
    if is_remote(entry):
        return []
    if is_glob(entry) or (path := local_path(entry)).is_dir():
        files = _local_files(entry, Ledger())
        # A glob may name the .bin files alone. In a folder, a .bin without an .idx may be anything.
        suffixes = _SUFFIXES if entry.lower().endswith(".bin") else (".idx",)
        return [file.with_suffix("") for file in files if file.suffix.lower() in suffixes]
    if path.suffix.lower() in _SUFFIXES and path.is_file():
        return [path.with_suffix("")]
    return [path] if not path.exists() and any(_with(path, suffix) for suffix in _SUFFIXES) else []


def _local_files(entry: str, ledger: Ledger) -> list[Path]:
    return [file for file in list_entry(entry, ledger).files if isinstance(file, Path)]


def _with(prefix: Path, suffix: str) -> Path | None:
    return next(filter(Path.is_file, (Path(f"{prefix}{suffix}"), Path(f"{prefix}{suffix.upper()}"))), None)


def _open(prefix: Path) -> _File:
    data, index = (_with(prefix, suffix) for suffix in _SUFFIXES)
    if data is None or index is None:
        raise InputError(f"{prefix}{'.idx' if data else '.bin'} is missing: Megatron data needs a .bin and its .idx")
    dtype, bounds = _read_index(index)
    if not bounds[-1]:
        raise InputError(f"{index} lists no tokens: remove it from data.path")
    if (size := data.stat().st_size) != (wanted := int(bounds[-1]) * dtype.itemsize):
        raise InputError(f"{data} has {size} bytes, but {index.name} describes {wanted}: copy both files again")
    return _File(data, dtype, bounds)


def _read_index(path: Path) -> tuple[np.dtype, np.ndarray]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise InputError(f"{path} is no Megatron index, which starts with MMIDIDX: make it with preprocess_data.py")
    _, version, code, sequences, edges = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if (size := path.stat().st_size) < (wanted := _HEADER.size + 12 * sequences + 8 * edges):
        raise InputError(f"{path} is truncated, with {size} of {wanted} bytes: copy it again")
    if version != 1 or code not in _DTYPES:
        raise InputError(f"{path} has version {version} and dtype code {code}; only version 1 with integers is read")

    dtype, body = np.dtype(_DTYPES[code]), np.memmap(path, np.uint8, "r")[_HEADER.size : wanted]
    lengths, offsets = body[: 4 * sequences].view("<i4"), body[4 * sequences : 12 * sequences].view("<i8")
    documents, starts = body[12 * sequences :].view("<i8"), np.r_[0, lengths.cumsum(dtype=np.int64)]
    in_order = edges and documents[0] == 0 and documents[-1] == sequences and (np.diff(documents) >= 0).all()
    if not in_order or (lengths < 0).any() or (offsets != starts[:-1] * dtype.itemsize).any():
        raise InputError(f"{path} is damaged, since its lengths, offsets and documents disagree: copy it again")
    return dtype, starts[documents]
