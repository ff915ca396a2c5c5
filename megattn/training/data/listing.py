"""Finds the files that an entry of `data.path` stands for. It is a file, a folder or a glob, local or in a bucket."""

from __future__ import annotations

import collections
import fnmatch
import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from megattn.common.errors import InputError
from megattn.training.data.files import File, RemoteFile, reading
from megattn.training.data.folders import Ledger, broken_link, reason_to_skip, walk
from megattn.training.stores import open_store

_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+))(?:-[0-9a-f]{16})?([^/]*)")  # as in train-00002-of-00008.parquet
_MOST_SHARDS = 100_000  # A larger number is something else, such as a date.


class Listing(NamedTuple):
    files: Sequence[File]
    are_chosen: bool  # whether the user picked these files, as opposed to the folder that they lie in


def is_remote(entry: str) -> bool:
    return "://" in entry and not entry.startswith("file://")


def local_path(entry: str) -> Path:
    return Path(entry.removeprefix("file://")).expanduser()


def is_glob(entry: str) -> bool:
    if is_remote(entry):
        return glob.has_magic(entry.replace("?", "") if entry.startswith("http") else entry)
    return glob.has_magic(entry) and not local_path(entry).exists()


def root_of(entry: str) -> str:
    """Returns what the names of an entry's files start with: its folder, or that of a glob's first wildcard."""
    fixed = re.split(r"[*?[]", entry)[0].rpartition("/")[0] if is_glob(entry) else entry
    if is_remote(entry):
        fs, path = open_store(fixed)
        return f"{fs.unstrip_protocol(path).rstrip('/')}/"
    return "" if (folder := local_path(fixed)) == Path() else f"{folder}/"


def list_entry(entry: str, ledger: Ledger, output_dir: Path | None = None) -> Listing:
    """Returns the entry's files in sorted order. Raises if there are none, or if `output_dir` is among them."""
    listing = _remote(entry, ledger) if is_remote(entry) else _local(entry, ledger, output_dir)
    if not listing.files and is_glob(entry):
        start = "" if is_remote(entry) else f" (relative paths start at {Path.cwd()})"
        raise InputError(f"data.path {entry} matches no file{start}: correct the pattern")
    if not listing.files:
        raise InputError(f"data.path {entry} holds no file that is not hidden: name the folder or files of your corpus")
    return listing


def check_shards(entry: str, files: Sequence[File]) -> None:
    """Raises if the files' names say that there are more of them. A glob may leave shards out on purpose."""
    series, pattern = collections.defaultdict(set), PurePosixPath(entry).name if is_glob(entry) else "*"
    for file in files:
        if (shard := _SHARD.fullmatch(file.name)) and int(shard[2]) <= int(shard[4]) <= _MOST_SHARDS:
            stem, number, middle, total, suffix = shard.groups()
            folder = str(file).removesuffix(file.name)
            series[folder, stem, len(total), middle, int(total), suffix].add(int(number))
    for (folder, stem, width, middle, count, suffix), numbers in series.items():
        first = int(count in numbers)  # Some tools count from 0, and others from 1.
        names = (f"{stem}{n:0{width}}{middle}{suffix}" for n in range(first, first + count) if n not in numbers)
        if missing := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
            more = f", and so are {len(missing) - 1:,} more" * (len(missing) > 1)
            raise InputError(
                f"the shard {folder}{missing[0]} of data.path {entry} is missing{more}: fetch it, or name only the "
                "shards that you have, with a list or a narrower glob"
            )


def _local(entry: str, ledger: Ledger, output_dir: Path | None) -> Listing:
    root, files = local_path(entry), set[Path]()
    paths = sorted(map(Path, glob.glob(str(root), recursive=True))) if is_glob(entry) else [root]
    for path in paths:
        if output_dir is not None:
            output, real = output_dir.resolve(), path.resolve()
            if output.is_relative_to(real):
                raise InputError(
                    f"output_dir {output_dir} is inside data.path {entry}, and would be read as data: move it"
                )
            if path != root and real.is_relative_to(output):
                ledger.left_out[path] = "it is the run's own output"
                continue
        if path.is_dir():
            files.update(walk(path, ledger, output_dir))
        elif path.is_file() or path != root:
            files.add(path)
        elif path.is_symlink() and not path.exists():
            raise broken_link(path)
        else:
            raise InputError(f"data.path {path} is no file or folder (relative paths start at {Path.cwd()})")
    return Listing(sorted(files), _chooses(entry) and not any(path.is_dir() for path in paths))


def _remote(entry: str, ledger: Ledger) -> Listing:
    try:
        fs, root = open_store(entry)
    except (ImportError, ValueError) as error:
        raise InputError(f"data.path {entry} cannot be opened: {error}") from None
    files: dict[PurePosixPath, File] = {}
    named = re.split(r"[*?[]", root)[0]  # As in a shell, a hidden folder is read only if the entry spells it out.
    with reading(entry):
        fs.invalidate_cache()
        try:
            matches = fs.glob(root, detail=True) if is_glob(entry) else {root: fs.info(root)}
        except FileNotFoundError:
            raise InputError(f"data.path {entry} is no file or folder: correct the URL") from None
        for match, details in matches.items():
            inside = fs.find(match, detail=True) if details["type"] == "directory" else {match: details}
            for name, each in inside.items():
                file = RemoteFile(fs.unstrip_protocol(name), fs, each | {"name": name})
                parts = name.removeprefix(named).split("/")[not named.endswith("/") :]
                if reason := next(filter(None, map(reason_to_skip, parts)), None):
                    ledger.left_out[file] = reason
                elif not name.endswith("/"):  # A bucket's console marks a folder with an empty object.
                    files[PurePosixPath(name)] = file
    has_folders = any(details["type"] == "directory" for details in matches.values())
    return Listing([files[name] for name in sorted(files)], _chooses(entry) and not has_folders)


def _chooses(entry: str) -> bool:
    """A glob that ends in * takes whatever is there, as a folder does."""
    return not entry.endswith("*")
