"""Opens a data file in the same way whether it is local or in a bucket, and compressed or not."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr

from megattn.common.errors import InputError

CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
# Each store has its own names for what changes when a file is rewritten.
_VERSION_FIELDS = ("etag", "md5hash", "crc32c", "generation", "blob_id", "mtime", "lastmodified", "updated", "created")
_BLOCK, _MOST_CHECKED = 1 << 20, 1 << 30
_LFS_POINTER = b"version https://git-lfs."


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
