"""Finds and opens the files that `data.path` stands for, local or in a bucket, and keeps account of each."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import glob
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.compression import compr

from megattn.common.errors import InputError
from megattn.common.files import open_store

CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
# Each store has its own names for what changes when a file is rewritten.
_VERSION_FIELDS = ("etag", "md5hash", "crc32c", "generation", "blob_id", "mtime", "lastmodified", "updated", "created")
_BLOCK, _MOST_CHECKED = 1 << 20, 1 << 30
_LFS_POINTER = b"version https://git-lfs."
_SYSTEM_FOLDERS = ("lost+found", "__MACOSX", "__pycache__")
_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+))(?:-[0-9a-f]{16})?([^/]*)")  # as in train-00002-of-00008.parquet
_MOST_SHARDS = 100_000  # A larger number is something else, such as a date.


@dataclass(frozen=True)
class RemoteFile:
    """A file on an fsspec file system, with the details that its listing gave."""

    url: str
    fs: AbstractFileSystem = field(compare=False)
    details: dict[str, Any] = field(compare=False)

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return PurePosixPath(self.url.partition("?")[0]).name

    def open(self, mode: str) -> Any:
        return io.BufferedReader(self.fs.open(self.details["name"], mode))


File = Path | RemoteFile


def unpacked_name(file: File) -> PurePath:
    """Returns the file's name without the suffix of its compression."""
    name = PurePath(file.name)
    return PurePath(name.stem) if name.suffix.lower() in CODECS else name


def suffix_of(file: File) -> str:
    return unpacked_name(file).suffix.lower()


def is_compressed(file: File) -> bool:
    return unpacked_name(file).name != file.name


def size_of(file: File) -> int:
    return file.lstat().st_size if isinstance(file, Path) and not file.exists() else _size(file)


def _size(file: File) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.details.get("size") or 0


def stamp_of(file: File) -> str | None:
    """Returns a text that changes whenever the file does, without reading it. Some servers offer none."""
    if isinstance(file, Path):
        with reading(file):
            status = file.stat()
        return f"{file.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    versions = sorted(f"{key}={x}" for key, x in file.details.items() if key.lower() in _VERSION_FIELDS and x)
    return f"{file} {_size(file)} {versions}" if versions else None


def checksum_of(paths: Sequence[Path]) -> int:
    """Returns the checksum of the files' bytes. Of more than 1 GiB it reads that much, in evenly spaced blocks."""
    checksum, stride = 0, _BLOCK * max(-(-sum(map(size_of, paths)) // _MOST_CHECKED), 1)
    for path in paths:
        with reading(path), path.open("rb") as file:
            for start in range(0, size_of(path), stride):
                file.seek(start)
                checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return checksum


@contextlib.contextmanager
def reading(file: object) -> Iterator[None]:
    """Names the file in any error. File systems and decompressors have no base class in common for theirs."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise unreadable(error, file) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{file} could not be read ({reason}): check that you may read it, that it is complete, and that its "
            "suffix names its format"
        ) from None


def unreadable(error: OSError, file: object) -> InputError:
    return InputError(
        f"{error.filename or file} could not be read ({error.strerror}): make it readable, or move it out of data.path"
    )


@contextlib.contextmanager
def opened(file: File) -> Iterator[tuple[io.BufferedReader, IO[bytes]]]:
    """Yields the file's content, and the file as it is stored. The two are the same if there is no compression."""
    with reading(file), file.open("rb") as stored:
        head = stored.peek(len(_LFS_POINTER))
        if head.startswith(_LFS_POINTER) and b"\noid " in head and _size(file) < 1024:
            raise InputError(f"{file} is a Git LFS pointer, and not the data itself: run `git lfs pull`")
        codec = CODECS.get(PurePath(file.name).suffix.lower())
        # A name such as a.parquet.gzip often tells only how the columns inside are compressed.
        if codec is None or head.startswith(b"PAR1"):
            yield stored, stored
        else:
            with io.BufferedReader(_decompressed(stored, codec), 1 << 16) as content:
                yield content, stored


def _decompressed(stored: IO[bytes], codec: str) -> Any:
    if codec in ("zstd", "lz4"):  # For these two fsspec would need further packages.
        import pyarrow

        return pyarrow.CompressedInputStream(stored, codec)
    return compr[codec](stored, mode="rb")


@dataclass
class Ledger:
    """The files that were read, each with what it held, and the files that were left out, each with the reason."""

    read: list[tuple[File, str]] = field(default_factory=list)
    left_out: dict[File, str] = field(default_factory=dict)


def walk(root: Path, ledger: Ledger, output_dir: Path | None = None) -> list[Path]:
    """Returns everything under `root` that is no folder, at any depth and in sorted order. That includes broken links.

    Whatever is not entered or not returned is noted in `ledger`.
    """
    seen: dict[Path, Path] = {}
    links = collections.deque([root])
    output = None if output_dir is None else output_dir.resolve()

    def files_in(folder: Path) -> Iterator[Path]:
        if (real := folder.resolve()) in seen:
            ledger.left_out[folder] = f"it is the same folder as {seen[real]}"
        elif folder != root and root.resolve().is_relative_to(real):
            ledger.left_out[folder] = "it links to a folder that contains data.path"
        elif folder != root and real == output:
            ledger.left_out[folder] = "it is the run's own output"
        else:
            seen[real] = folder
            for path in sorted(folder.iterdir()):
                if reason := reason_to_skip(path.name):
                    ledger.left_out[path] = reason
                elif not path.is_dir():
                    yield path
                elif path.is_symlink():
                    links.append(path)  # Links wait, so that a folder is read under its own name if it has one here.
                else:
                    yield from files_in(path)

    files: list[Path] = []
    try:
        while links:
            files += files_in(links.popleft())
    except OSError as error:
        raise unreadable(error, root) from None
    return sorted(files)


def reason_to_skip(name: str) -> str | None:
    if name.startswith("."):
        return "it is hidden"
    return "it belongs to the system" if name in _SYSTEM_FOLDERS else None


def broken_link(path: Path) -> InputError:
    return InputError(f"{path} links to {path.readlink()}, which cannot be found: restore that, or remove the link")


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
