"""Packs a Hugging Face tokenizer into the zip file that a checkpoint keeps, and unpacks it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megattn.training.schema import RunConfig
from megattn.training.writing import writing


def has_files(name: str | None) -> bool:
    return name not in (None, "bytes")


def from_pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    return AutoTokenizer.from_pretrained(str(folder) if folder.exists() else name, trust_remote_code=False)


def pack(name: str) -> bytes:
    tokenizer, content = from_pretrained(name), io.BytesIO()
    with _scratch() as folder, zipfile.ZipFile(content, "w") as archive:
        with writing(folder, "TMPDIR"):
            tokenizer.save_pretrained(folder)
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # It has no date, so the bytes repeat.
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


@contextlib.contextmanager
def unpacked(content: bytes) -> Iterator[str]:
    """Yields a temporary folder from which the packed tokenizer loads."""
    with _scratch() as folder:
        with writing(folder, "TMPDIR"), zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.extractall(folder)
        yield str(folder)


@contextlib.contextmanager
def using(content: bytes | None, config: RunConfig) -> Iterator[RunConfig]:
    """Yields the config with the packed tokenizer, if there is one, as its `data.tokenizer`."""
    if content is None:
        yield config
        return
    with unpacked(content) as folder:
        yield dataclasses.replace(config, data=dataclasses.replace(config.data, tokenizer=folder))


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="megattn-tokenizer-") as folder:
        yield Path(folder)
