"""Fills an export's folder so that it never holds a model that loads but is unfinished or unproven."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError
from megattn.models.hf.files import CONFIG
from megattn.training.locks import locked
from megattn.training.writing import writing

_SETTING, _LOCK, _STAGE = "OUT_DIR", ".export.lock", ".export.partial"


@contextlib.contextmanager
def staged(out: str) -> Iterator[Path]:
    """Yields a hidden folder inside `out`, whose files move up if the block succeeds. config.json moves last."""
    if "://" in out:
        raise InputError(f"{_SETTING} {out} must be a local folder: export to one, and copy that")
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{_SETTING} {out} is a file: name a new or empty folder")
    with writing(folder, _SETTING), locked(folder / _LOCK, _SETTING):
        if held := sorted({path.name for path in folder.iterdir()} - {_LOCK, _STAGE}):
            raise InputError(f"{_SETTING} {out} already holds {held[0]}, and nothing is overwritten: name a new folder")
        stage = folder / _STAGE
        if stage.exists():  # An export was killed here.
            shutil.rmtree(stage)
        stage.mkdir()
        try:
            yield stage
            for path in filter(Path.is_file, stage.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
